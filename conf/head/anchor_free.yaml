# A box and class scores for each cell, with no objectness.
defaults:
  - _self_
  - override /criterion@_global_.criterion: quality

_target_: skyablate.models.AnchorFreeHead
_partial_: true
depth: 1
bins: 16  # of the distribution that gives each of a box's four values; null predicts them directly
