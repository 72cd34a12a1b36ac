# @package _global_
# `sky` for thousands of images and many epochs: larger batches, a slower EMA and more augmentation.
defaults:
  - override /crops: objects
  - override /optimizer: muon
  - override /augment: yolov5

resolution: native
epochs: 50
batch_size: 8
schedule:
  hold: 0.3
  smooth: true
  warmup_epochs: 0
  warmup_min_steps: 300
  warmup_bias_lr: 0
  images_per_update: 8
  ema_decay: 0.9995
scoring:
  nms_iou: 0.5
  voting_iou: 0.5
