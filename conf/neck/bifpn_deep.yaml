# BiFPN with skips at strides 16 and 32 only: our reading of the high-altitude paper.
defaults:
  - pan
  - _self_
  - override /fusion@_global_.fusion: weighted

skips: [p4, p5]
