# @package _global_
# YOLOv5m, release 6.
defaults:
  - override /scale: m
