# A linear mixed model: heads on [x, 1].
defaults:
  - /schema/model/linear@_here_
  - _self_

features: 0
direct_inputs: 256
