# A small convolutional LDR on one array of images. `hidden` is its number of channels.
defaults:
  - /schema/model/conv@_here_
  - _self_

backbone: conv
