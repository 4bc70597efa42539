# A Gaussian at each head's mode; trains on the Laplace evidence.
defaults:
  - /schema/posterior/laplace@_here_
  - _self_
