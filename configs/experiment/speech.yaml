# @package _global_
# Free Spoken Digits: learn from three speakers, and recognise three others. See docs/recipes.md.
defaults:
  - override /data: table
  - override /model: conv
  - override /hyperposterior: point

data:
  path: data/speech.npz
  classes: speaker
  features: [features]
  holdout_tasks: 3
trainer:
  max_steps: 300
