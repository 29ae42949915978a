defaults:
  - task: ???
  - backend: ??? # Left out, the command line fills in the best that the machine has.
  - budget: default
  - search: default
  - judge: default
  - llm: default
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

seed: 0 # Fixes the search's choices, never the judge's inputs.

# A run writes its own folder, and Hydra writes none.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    subdir: .
  job:
    chdir: false
