# @package _global_
# YOLOv5l, release 6.
defaults:
  - override /scale: l
