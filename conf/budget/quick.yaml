# @package _global_
# Full-size models for a fixed number of steps on crops: enough to compare rows on real data in minutes.
defaults:
  - override /crops: small
  - override /optimizer: muon_blocks
  - override /augment: light

budget:
  narrow: 1.0
  max_depth: null
  shrink: 1.0
  seeds: 3

epochs: 5
steps_per_epoch: 160
batch_size: 4
validations: 1
schedule:
  hold: 0.3
  smooth: true
  warmup_epochs: 0
  warmup_min_steps: 30
  warmup_bias_lr: 0
  images_per_update: 4
  ema_decay: 0.99
  ema_ramp_updates: 200
criterion:
  class_gain: 1.5
