# A 3x3 convolution: YOLOv4-tiny.
_target_: skyablate.nn.layers.strided_stem
_partial_: true
kernel: 3
