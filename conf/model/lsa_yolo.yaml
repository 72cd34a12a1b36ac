# @package _global_
# LSA_YOLO: YOLOv5s with LM-fem, S-ECA in backbone and neck, AFF and Focal-EIoU.
defaults:
  - override /scale: s
  - override /block: lmfem
  - override /attention: seca
  - override /placement: two_stages_and_neck
  - override /neck: aff
  - override /loss: focal_eiou
