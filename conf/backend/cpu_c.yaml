name: cpu_c
_target_: autoresearch.backends.cpu_c.backend.CpuC
default_sizes: laptop
default_dtype: float32
