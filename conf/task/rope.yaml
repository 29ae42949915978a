name: rope
_target_: autoresearch.tasks.rope.Rope
batch: ${size_for:{card:2,mac:1,laptop:1}}
heads: 32
seq: ${size_for:{card:2048,mac:512,laptop:256}}
head_dim: 128
dtype: ${backend.default_dtype}
interleaved: false
