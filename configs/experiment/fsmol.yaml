# @package _global_
# FS-Mol: thousands of small assays. docs/recipes.md says how to get the data.
defaults:
  - override /data: table
  - override /model: mlp
  - override /hyperposterior: point

data:
  path: data/fsmol.npz
  scale_arrays: false
  holdout_tasks: unseen
  batch_rows: 1024
  task_rows: 128
trainer:
  max_steps: 1500
