# @package _global_
# Maximum likelihood with correlated random slopes on every input, as lme4 would fit it.
defaults:
  - override /model: linear
  - override /posterior: laplace
  - override /hyperposterior: point

likelihood: auto_gaussian
model:
  covariance: full
  hyperprior: flat
posterior:
  solver_steps: 4
