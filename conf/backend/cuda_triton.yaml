name: cuda_triton
_target_: autoresearch.backends.cuda_triton.backend.CudaTriton
default_sizes: card
default_dtype: float16
gguf_dtype: float32 # The activations that ggml gives its CUDA kernels.
arch: sm90 # What to compile for when there is no card: sm75 to sm120, or AMD's gfx942.
ggml: null # The folder of your llama.cpp's shared libraries, as quant_matmul's baseline.
