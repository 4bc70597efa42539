# One LDR for all tasks (eq. 14).
defaults:
  - /schema/sharing/hard@_here_
  - _self_
