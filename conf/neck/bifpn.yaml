# PAN with skips from the backbone and weighted sums.
defaults:
  - pan
  - _self_
  - override /fusion@_global_.fusion: weighted

skips: [p3, p4, p5]
