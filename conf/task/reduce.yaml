name: reduce
_target_: autoresearch.tasks.reduce.Reduce
rows: ${size_for:{card:8192,mac:1024,laptop:256}}
cols: ${size_for:{card:8192,mac:4096,laptop:4096}}
dtype: ${backend.default_dtype}
op: sum # Or max.
