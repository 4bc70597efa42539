# Baxter's delta approximation: trains as laplace does, predicts from the mode.
defaults:
  - /schema/posterior/map@_here_
  - _self_
