# YOLOv5's C3, which CSPBiA-YOLO calls CSP2_X where it has no shortcuts.
_target_: skyablate.nn.layers.C3
_partial_: true
transition: false
