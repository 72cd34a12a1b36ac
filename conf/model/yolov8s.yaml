# @package _global_
# YOLOv8s.
defaults:
  - override /scale: s
  - override /backbone: yolov8
  - override /stem: conv3
  - override /body: c2f
  - override /pool: sppf
  - override /block: double_conv
  - override /laterals: direct
  - override /head: dfl
  - override /assigner: task_aligned
  - override /criterion: task_aligned
  - override /recipe: yolov8
