name: swiglu
_target_: autoresearch.tasks.swiglu.SwiGlu
rows: ${size_for:{card:2048,mac:256,laptop:128}}
cols: ${size_for:{card:14336,mac:8192,laptop:8192}}
dtype: ${backend.default_dtype}
