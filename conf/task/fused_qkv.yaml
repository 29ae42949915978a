name: fused_qkv
_target_: autoresearch.tasks.fused_qkv.FusedQkv
m: 1
n_q: 2048
n_kv: 512
k: 2048
dtype: ${backend.default_dtype}
norm: none # Or rms, rms_offset, layer.
bias: false
