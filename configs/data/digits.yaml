# scikit-learn's 8 x 8 handwritten digits, which need no download. Each digit is a task.
defaults:
  - /schema/data/digits@_here_
  - _self_
