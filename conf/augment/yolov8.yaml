# YOLOv5's, without mosaic in the last 10 epochs.
defaults:
  - yolov5
  - _self_
final_epochs_without_mosaic: 10
