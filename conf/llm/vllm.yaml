defaults: [default, _self_]

model: hosted_vllm/NAME # Give llm.model, with the name that the server was started with.
api_base: http://localhost:8000/v1
input_price: 0
output_price: 0
shares_device: true
