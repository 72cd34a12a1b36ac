# One 3x3: YOLOv4-tiny.
_target_: skyablate.nn.blocks.convolution
_partial_: true
