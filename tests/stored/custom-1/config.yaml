task:
  name: custom
  path: /gone/gated_norm.py
  function: null
  dtype: float16
  force: false
  library_calls: false
  x_0: 8
  x_1: 200
backend:
  name: cuda_triton
  arch: sm90
  ggml: null
budget:
  minutes: auto
  trials: 1
  usd: auto
  tokens: null
  replies: null
  build_minutes: 10
search:
  random_trials: 6
  exploration: 1.5
  untimed_trials: 3
  compilers: null
  short_trials: 12
  long_trials: 48
judge:
  deterministic: false
  compile_seconds: 60
  call_seconds: 30
  memory_gb: null
llm:
  model: null
  api_base: null
  api_key_env: null
  input_price: null
  output_price: null
  context_tokens: null
  reply_tokens: 32000
  timeout_seconds: 900
  extra: {}
  concurrency: 3
  repairs: 2
  templates: null
  untimed: false
  shares_device: false
seed: 0
