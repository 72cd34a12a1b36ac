# PAN, then AWF at half width.
defaults:
  - pan
  - override /refine@_global_.refine: awf_light
