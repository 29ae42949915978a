# For `model model=SOURCE`, unless that is a GGUF file.
batch: 1
prompt: 512 # Tokens in a prompt, or in an encoder's input.
generate: 64 # Tokens to decode after it.
cache: null # The tokens that the cache holds. null: prompt + generate.
dtype: null # null: the model's own, if that has 16 bits.
inputs: {} # Example inputs by name, such as {x: [8, 1024]}.
phases: null # Some of prefill, decode and forward. null: all that the model has.
random_weights: false # Build the model from its config.json alone.
trust_remote_code: false # Run Python code that comes with the model.
