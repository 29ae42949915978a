name: quant_matmul
_target_: autoresearch.tasks.quant_matmul.QuantMatmul
m: 1
n: ${size_for:{card:4096,mac:4096,laptop:1024}}
k: ${size_for:{card:14336,mac:4096,laptop:1024}}
dtype: ${backend.default_dtype}
format: q4_k # Or q4_0, q5_0, q5_1, q8_0, q5_k, q6_k; on a Mac also affine4, affine8.
strict: false # True allows neither 8-bit activations nor arithmetic coarser than the dtype's.
group_size: 64 # Of the affine formats.
