# @package _global_
# YOLOv5l, release 5: the baseline of MSA-YOLO.
defaults:
  - override /scale: l
  - override /backbone: csp_darknet_r5
  - override /stem: focus
  - override /pool: spp
