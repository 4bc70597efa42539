# @package _global_
# Learn from the digits 0 to 6, and see how few examples 7, 8 and 9 then need.
defaults:
  - override /data: digits
  - override /model: conv

data:
  holdout_tasks: ["7", "8", "9"]
hyperposterior:
  draws: 8
trainer:
  max_steps: 400
