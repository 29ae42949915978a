task:
  name: softmax
  dtype: float16
  rows: 1024
  cols: 50257
backend:
  name: cuda_triton
  arch: sm90
budget:
  minutes: 60
  trials: null
  usd: auto
  tokens: null
  replies: 3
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
  model: openai/relayed
  api_base: http://127.0.0.1:18432
  api_key_env: null
  input_price: 0
  output_price: 0
  context_tokens: 200000
  reply_tokens: 32000
  timeout_seconds: 3000
  extra: {}
  concurrency: 1
  repairs: 2
  templates: null
  untimed: true
seed: 0
