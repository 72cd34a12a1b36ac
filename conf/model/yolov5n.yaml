# @package _global_
# YOLOv5n, release 6.
defaults:
  - override /scale: n
