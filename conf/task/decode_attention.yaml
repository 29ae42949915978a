name: decode_attention
_target_: autoresearch.tasks.decode_attention.DecodeAttention
batch: 1
heads: 32
kv_heads: 8
seq: ${size_for:{card:8192,mac:4096,laptop:1024}}
head_dim: 128
dtype: ${backend.default_dtype}
