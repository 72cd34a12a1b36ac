# YOLO11's head: dfl with a depthwise class branch.
defaults:
  - dfl
  - _self_
depthwise: true
