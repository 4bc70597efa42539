# The Gaussian with the best ELBO. Better where a task has one class.
defaults:
  - /schema/posterior/variational@_here_
  - _self_
