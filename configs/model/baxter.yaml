# The paper's network and nothing else: heads on [phi(x), 1].
defaults:
  - /schema/model/baxter@_here_
  - _self_

direct_inputs: 0
backbone: tanh
