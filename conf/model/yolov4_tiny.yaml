# @package _global_
# The network of YOLOv4-tiny.
defaults:
  - override /scale: l
  - override /backbone: tiny_darknet
  - override /stem: conv3
  - override /block: conv
  - override /pool: none
  - override /activation: leaky_relu
  - override /levels: p4_p5
  - override /neck: tiny_fpn
