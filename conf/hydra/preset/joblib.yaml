# @package hydra.launcher
n_jobs: ${devices:} # One for each visible card.
# Jobs are long, so none is promised to a worker that is still busy.
batch_size: 1
pre_dispatch: n_jobs
