name: fused_quant_linear
_target_: autoresearch.tasks.fused_quant_linear.FusedQuantLinear
m: 1
n: ${size_for:{card:8192,mac:8192,laptop:2048}}
k: 2048
dtype: ${backend.default_dtype}
norm: none # Or rms, rms_offset, layer.
bias: false
activation: none # Or silu, gelu, gelu_tanh, relu.
gate: false
residual: false
format: affine4 # Or affine8.
group_size: 64
