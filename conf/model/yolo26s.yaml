# @package _global_
# YOLO26s.
defaults:
  - override /scale: s
  - override /backbone: yolo11
  - override /stem: conv3
  - override /body: c3k2_attended
  - override /pool: sppf_residual
  - override /block: double_conv
  - override /laterals: direct
  - override /head: nms_free
  - override /assigner: task_aligned
  - override /criterion: task_aligned
  - override /recipe: yolov8
