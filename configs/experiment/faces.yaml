# @package _global_
# The ORL faces: learn from 30 people, and recognise 10 others. See docs/recipes.md.
defaults:
  - override /data: table
  - override /model: conv

data:
  path: data/faces.npz
  classes: person
  features: [images]
  image_size: 28
  holdout_tasks: ["31", "32", "33", "34", "35", "36", "37", "38", "39", "40"]
hyperposterior:
  draws: 8
trainer:
  max_steps: 400
