# The config for Hydra's sweeper and launcher. Jobs are composed beforehand, so `job` is only an index.
defaults:
  - _self_
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

job: 0
objective: map50  # the val score that hydra/sweeper=optuna optimizes

hydra:
  output_subdir: null
  sweep:
    subdir: .
  job:
    chdir: false
