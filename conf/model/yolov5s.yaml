# @package _global_
# YOLOv5s, release 6.
defaults:
  - override /scale: s
