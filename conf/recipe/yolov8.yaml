# @package _global_
# The optimizer, warm-up, augmentation and NMS threshold of YOLOv8, YOLO11 and YOLO26.
defaults:
  - override /optimizer: auto
  - override /augment: yolov8

schedule:
  warmup_min_steps: 0
  warmup_bias_lr: 0
scoring:
  nms_iou: 0.7
