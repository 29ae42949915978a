defaults: [default, _self_]

model: gemini/gemini-3.1-pro-preview # Reads GEMINI_API_KEY.
