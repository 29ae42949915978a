name: metal_mlx
_target_: autoresearch.backends.metal_mlx.backend.MetalMlx
default_sizes: mac
default_dtype: float16
