# @package _global_
# Many small updates on crops of the unscaled images.
defaults:
  - override /crops: dense
  - override /optimizer: muon
  - override /augment: light

resolution: native
epochs: 20
batch_size: 2
schedule:
  hold: 0.3
  smooth: true
  warmup_epochs: 0
  warmup_min_steps: 30
  warmup_bias_lr: 0
  images_per_update: 2
  ema_decay: 0.99
  ema_ramp_updates: 200
scoring:
  nms_iou: 0.5
  voting_iou: 0.5
