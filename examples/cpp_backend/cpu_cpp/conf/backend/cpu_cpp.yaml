name: cpu_cpp
_target_: cpu_cpp.backend.CpuCpp
default_sizes: laptop # Or mac, or card.
default_dtype: float32
