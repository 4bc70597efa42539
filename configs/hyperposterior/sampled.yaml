# Langevin draws of the shared weights and their scales (eq. 43 and 45).
defaults:
  - /schema/hyperposterior/sampled@_here_
  - _self_
