# Heads on [phi(x), x, 1], which contains the linear mixed model.
defaults:
  - /schema/model/tables@_here_
  - _self_
