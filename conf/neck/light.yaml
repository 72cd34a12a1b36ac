# Top-down with sum fusion, with separate widths and depths.
defaults:
  - _self_
  - override /fusion@_global_.fusion: sum

_target_: skyablate.models.LightNeck
_partial_: true
widths: {p2: 128, p3: 256, p4: 384, p5: 384, p6: 384}
depths: {p2: 3, p3: 6, p4: 6, p5: 3, p6: 3}
