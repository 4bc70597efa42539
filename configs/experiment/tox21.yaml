# @package _global_
# Tox21: twelve assays on the same molecules. docs/recipes.md says how to get the data.
defaults:
  - override /data: table
  - override /model: mlp

data:
  path: data/tox21.parquet
  labels: ["NR-*", "SR-*"]
  features: ["fp*"]
model:
  hidden: 128
  features: 32
  direct_inputs: 0
trainer:
  max_steps: 800
