# @package _global_
# YOLO26's head: direct distances, and a second set of branches that predicts one box per object.
defaults:
  - override /assigner: task_aligned
  - override /criterion: task_aligned

head:
  _target_: skyablate.models.DistanceHead
  _partial_: true
  bins: null
  depthwise: true
  one_to_one: true
scoring:
  nms: false
