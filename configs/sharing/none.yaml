# The independent learner: every task has its own LDR and a fixed prior.
defaults:
  - /schema/sharing/none@_here_
  - _self_
