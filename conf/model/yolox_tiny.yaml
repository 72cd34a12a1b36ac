# @package _global_
# The network and matching of YOLOX-tiny.
defaults:
  - override /scale: tiny
  - override /backbone: csp_darknet_r5
  - override /stem: focus
  - override /pool: spp
  - override /head: decoupled
  - override /assigner: simota
  - override /loss: iou
