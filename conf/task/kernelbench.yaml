name: kernelbench
_target_: autoresearch.custom.tasks.CustomTask
level: null
problem: null # Its number. Its sizes are further keys.
path: null # Your copy of KernelBench, or one problem's file. Left out, the Hugging Face data set.
function: Model
dtype: null # Left out, that of its inputs.
force: false # Go on even if the judge cannot tell right from wrong.
library_calls: true # A kernel may leave part of the work to PyTorch.
