# PAN, then MSA-YOLO's AWF.
defaults:
  - pan
  - override /refine@_global_.refine: awf
