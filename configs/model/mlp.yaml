# A wide ReLU network with dropout, for many sparse inputs such as fingerprints.
defaults:
  - /schema/model/mlp@_here_
  - _self_

backbone: mlp
