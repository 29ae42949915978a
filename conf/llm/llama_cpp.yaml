defaults: [default, _self_]

model: llamafile/local # llama-server answers with the model that it has loaded.
api_base: http://localhost:8080/v1
input_price: 0
output_price: 0
concurrency: 1
shares_device: true
