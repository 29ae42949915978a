name: metal_mlx
_target_: autoresearch.backends.metal_mlx.backend.MetalMlx
default_sizes: laptop
default_dtype: float16
