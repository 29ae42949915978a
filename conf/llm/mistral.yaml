defaults: [default, _self_]

model: mistral/mistral-large-latest # Reads MISTRAL_API_KEY.
