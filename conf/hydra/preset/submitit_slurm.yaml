# @package hydra.launcher
name: autoresearch
gpus_per_node: 1
cpus_per_task: 8 # Most of them compile.
mem_gb: 32
timeout_min: 120
max_num_timeout: 24 # A job that runs out of time is queued again, and resumes.
additional_parameters:
  requeue: true # So is one that is pre-empted, whatever the cluster's default.
