# @package _global_
# CSPBiA-YOLO: YOLOX-tiny with BiFPN, seven CBAMs and softmax classes.
defaults:
  - override /scale: tiny
  - override /backbone: csp_darknet_r5
  - override /stem: focus
  - override /pool: spp
  - override /neck: bifpn
  - override /attention: cbam
  - override /placement: outputs_and_resampling
  - override /head: decoupled_softmax
  - override /assigner: simota
  - override /loss: iou
