name: cross_entropy
_target_: autoresearch.tasks.cross_entropy.CrossEntropy
rows: ${size_for:{card:4096,mac:256,laptop:64}}
cols: 32000
dtype: ${backend.default_dtype}
