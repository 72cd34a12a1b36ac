# The decoupled head with a softmax over classes, as in CSPBiA-YOLO.
defaults:
  - decoupled
  - _self_

softmax: true
