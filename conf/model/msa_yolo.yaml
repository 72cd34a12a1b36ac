# @package _global_
# MSA-YOLO: YOLOv5l release 5 with MSAU in every backbone block, and AWF.
defaults:
  - override /scale: l
  - override /backbone: csp_darknet_r5
  - override /stem: focus
  - override /pool: spp
  - override /attention: msau
  - override /placement: backbone_blocks
  - override /neck: awf_light
