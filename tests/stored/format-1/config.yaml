task:
  name: rmsnorm
  dtype: float32
  rows: 32
  cols: 512
backend:
  name: cpu_c
budget:
  minutes: 1.5
  trials: 2
search:
  random_trials: 6
  exploration: 1.5
  untimed_trials: 3
  compilers: null
judge:
  deterministic: false
  compile_seconds: 60
  call_seconds: 30
  memory_gb: null
seed: 0
