name: custom
_target_: autoresearch.custom.tasks.CustomTask
path: null # Your Python file. Its sizes are further keys.
function: null # Which of its functions or classes, if that is not plain to see.
dtype: null # Left out, that of its example inputs.
force: false # Go on even if the judge cannot tell right from wrong.
library_calls: false # Whether a kernel may leave part of the work to its framework.
