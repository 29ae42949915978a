defaults: [default, _self_]

model: deepseek/deepseek-v4-pro # Reads DEEPSEEK_API_KEY.
