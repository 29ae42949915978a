name: swiglu_mlp
_target_: autoresearch.tasks.swiglu_mlp.SwiGluMlp
m: ${size_for:{card:2048,mac:256,laptop:128}}
dim: ${size_for:{card:4096,mac:1024,laptop:512}}
hidden: ${size_for:{card:14336,mac:2816,laptop:1408}}
dtype: ${backend.default_dtype}
