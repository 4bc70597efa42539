# Hydra's own settings, for every command.
defaults:
  - _self_
  # The commands say what they do, and a run's config.yaml is its record.
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

hydra:
  output_subdir: null
  # Left empty, these follow `out`, or else are a new folder under runs/.
  run:
    dir: ""
  sweep:
    dir: ""
