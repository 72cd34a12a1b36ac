# @package _global_
# YOLOv5s release 3 with the detail boost, Mish, a deeper BiFPN and a stride-4 head.
defaults:
  - override /scale: s
  - override /backbone: csp_darknet_r5
  - override /stem: focus
  - override /pool: spp
  - override /body: bottleneck_csp
  - override /loss: giou
  - override /preprocess: detail_boost
  - override /activation: mish
  - override /neck: bifpn_deep
  - override /levels: p2_p5_from_p6
