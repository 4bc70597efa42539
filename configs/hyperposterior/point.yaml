# The mode of the shared weights, with the layer scales fixed.
defaults:
  - /schema/hyperposterior/point@_here_
  - _self_
