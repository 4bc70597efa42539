# @package _global_
# Omniglot: a binary task for each character. docs/recipes.md says how to get the data.
defaults:
  - override /data: table
  - override /model: conv
  - override /hyperposterior: point

data:
  path: data/omniglot.npz
  classes: character
  split: vinyals_split
  features: [images]
  holdout_tasks: unseen
  task_rows: 2
trainer:
  max_steps: 4500
