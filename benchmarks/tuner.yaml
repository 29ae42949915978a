defaults:
  - search: shipped
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

recordings: benchmarks/records/h100-spaces # A folder that spaces.py has filled.
seed: 0
within: 0.02 # Of the best configuration's speed.

hydra:
  output_subdir: null
  job:
    chdir: false
