# YOLOv8's head: a distribution for the distance to each side of a box, and no objectness.
defaults:
  - _self_
  - override /assigner@_global_.assigner: task_aligned
  - override /criterion@_global_.criterion: task_aligned

_target_: skyablate.models.DistanceHead
_partial_: true
bins: 16  # null predicts the distances directly
depthwise: false
