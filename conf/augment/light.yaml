# Slight scale jitter and a flip, since a run of minutes is too short to overfit.
defaults:
  - none
  - _self_

scale: 0.25
transforms:
  flip: {_target_: albumentations.HorizontalFlip, p: 0.5}
