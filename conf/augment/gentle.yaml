# YOLOv5's, with less scale jitter, which suits a short run.
defaults:
  - yolov5
  - _self_

scale: 0.2
