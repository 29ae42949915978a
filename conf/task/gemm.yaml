name: gemm
_target_: autoresearch.tasks.gemm.Gemm
m: ${size_for:{card:4096,mac:1024,laptop:1024}}
n: ${size_for:{card:4096,mac:1024,laptop:1024}}
k: ${size_for:{card:4096,mac:1024,laptop:1024}}
dtype: ${backend.default_dtype}
layout: standard # Or linear, for b[n,k].
bias: false
