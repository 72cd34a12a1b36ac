# YOLO26's SPPF, with a shortcut.
defaults:
  - sppf
  - _self_
linear_entry: true
residual: true
