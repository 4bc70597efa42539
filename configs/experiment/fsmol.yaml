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
  batch_rows: 2048
  # Large samples of an assay teach more than small ones, even for adapting from 16 rows.
  task_rows: 1024
model:
  hidden: 1024
hyperposterior:
  learning_rate: 0.025
trainer:
  max_steps: 2500
