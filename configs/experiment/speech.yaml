# @package _global_
# Free Spoken Digits: learn from three speakers, and recognise three others. See docs/recipes.md.
defaults:
  - override /data: table
  - override /model: conv

data:
  path: data/speech.npz
  classes: speaker
  features: [features]
  holdout_tasks: [nicolas, theo, yweweler]
hyperposterior:
  draws: 8
trainer:
  max_steps: 400
