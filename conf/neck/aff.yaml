# PAN with LSA_YOLO's AFF at each node.
defaults:
  - pan
  - override /fusion@_global_.fusion: aff
