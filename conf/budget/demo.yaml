# @package _global_
# Narrow, shallow models on a downscaled input, so that a row trains on the demo scenes in seconds.
defaults:
  - override /optimizer: adamw
  - override /augment: gentle

budget:
  narrow: 0.25
  max_depth: 0.33
  shrink: 0.3  # doubled for a model with no head finer than stride 16
  seeds: 1

epochs: 7
validations: 3
schedule:
  warmup_epochs: 1
  warmup_min_steps: 20
  warmup_bias_lr: 0
  images_per_update: 8
  ema_ramp_updates: 130
criterion:
  class_gain: 1.0
