# @package _global_
# The network of YOLOv3.
defaults:
  - override /scale: l
  - override /backbone: darknet53
  - override /stem: darknet53
  - override /body: stack
  - override /block: darknet
  - override /pool: none
  - override /activation: leaky_relu
  - override /neck: darknet_fpn
