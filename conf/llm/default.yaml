model: null # Any litellm model, or a list. null: the tuner works alone.
api_base: null
api_key_env: null # The variable that holds the key. null: the provider's usual one.
input_price: null # Dollars for a million tokens. null: litellm's price.
output_price: null
context_tokens: null # null: litellm's figure, or else 32768.
reply_tokens: 32000 # Reasoning included. Never more than a third of the context.
timeout_seconds: 900
extra: {} # Passed to litellm.completion, such as temperature or reasoning_effort.
concurrency: 3 # Rewrites under way at once, whether being written or tuned.
repairs: 2 # Times that a failure goes back to the model.
templates: null # A folder of prompt templates that replace the shipped ones of their names.
untimed: false # Ask the model even where nothing can be timed.
shares_device: false # The model runs on the device being timed, so the two take turns.
