name: fused_linear
_target_: autoresearch.tasks.fused_linear.FusedLinear
m: 1
n: ${size_for:{card:8192,mac:4096,laptop:2048}}
k: 2048
dtype: ${backend.default_dtype}
norm: none # Or rms, rms_offset, layer.
bias: false
activation: none # Or silu, gelu, gelu_tanh, relu.
gate: false
residual: false
layout: linear # Or plain, for w[k,n].
