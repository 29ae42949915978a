defaults: [default, _self_]

model: ollama_chat/qwen3-coder
api_base: http://localhost:11434
input_price: 0
output_price: 0
concurrency: 1
shares_device: true
