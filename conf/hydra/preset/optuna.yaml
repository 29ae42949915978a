# @package hydra.sweeper
direction: maximize
n_jobs: ${devices:} # Jobs proposed together.
sampler:
  seed: 0 # A resumed sweep then proposes the finished jobs again, and is given their results.
