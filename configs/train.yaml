# Keys, types and defaults are in the schema, ldr/cli/settings.py; `ldr train --help` lists them.
defaults:
  - train_schema
  - data: teacher
  - model: tables
  - posterior: variational
  - hyperposterior: sampled
  - sharing: hard
  - logger: tensorboard
  - callbacks: none
  - _self_
  - experiment: null
