# @package _global_
# YOLOv5s, release 3: the baseline of the high-altitude paper.
defaults:
  - override /scale: s
  - override /backbone: csp_darknet_r5
  - override /stem: focus
  - override /pool: spp
  - override /body: bottleneck_csp
  - override /activation: leaky_relu
  - override /loss: giou
