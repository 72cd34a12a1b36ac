# A 6x6 convolution: YOLOv5 release 6.
_target_: skyablate.nn.layers.strided_stem
_partial_: true
kernel: 6
