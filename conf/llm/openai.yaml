defaults: [default, _self_]

model: openai/gpt-6.2-sol # Reads OPENAI_API_KEY.
