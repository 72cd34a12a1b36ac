# YOLOv5's 1x1 and 3x3.
_target_: skyablate.nn.blocks.Bottleneck
_partial_: true
expansion: 1.0
