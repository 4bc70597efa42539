# @package _global_
# Learn from the digits 0 to 6, and see how few examples 7, 8 and 9 then need.
defaults:
  - override /data: digits
  - override /model: conv
  - override /hyperposterior: point

data:
  holdout_tasks: ["7", "8", "9"]
trainer:
  max_steps: 150
