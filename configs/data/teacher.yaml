# Baxter's environment: a true LDR, and heads drawn from a true prior.
defaults:
  - /schema/data/teacher@_here_
  - _self_
