# The stages of YOLOv8.
defaults:
  - csp_darknet
  - _self_
depths: {p4: 6}
