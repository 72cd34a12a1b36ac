# @package _global_
# YOLO11s.
defaults:
  - override /scale: s
  - override /backbone: yolo11
  - override /stem: conv3
  - override /body: c3k2
  - override /pool: sppf
  - override /block: double_conv
  - override /laterals: direct
  - override /head: dfl_light
  - override /assigner: task_aligned
  - override /criterion: task_aligned
  - override /recipe: yolov8
