name: attention_step
_target_: autoresearch.tasks.attention_step.AttentionStep
batch: 1
heads: 32
kv_heads: 8
seq: 1024
head_dim: 64
dtype: ${backend.default_dtype}
rope: half # Or interleaved, none.
norm: none # Or rms, rms_offset.
