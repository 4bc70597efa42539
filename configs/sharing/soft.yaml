# Each task's LDR weights are Gaussian around the shared ones (eq. 37).
defaults:
  - /schema/sharing/soft@_here_
  - _self_
