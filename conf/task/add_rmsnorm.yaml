name: add_rmsnorm
_target_: autoresearch.tasks.add_rmsnorm.AddRmsNorm
rows: ${size_for:{card:4096,mac:512,laptop:256}}
cols: 4096
dtype: ${backend.default_dtype}
