# YOLOv3's 1x1 to half width and 3x3 back.
_target_: skyablate.nn.blocks.Bottleneck
_partial_: true
expansion: 0.5
