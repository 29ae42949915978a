defaults: [default, _self_]

model: anthropic/claude-sonnet-5-5 # Reads ANTHROPIC_API_KEY.
