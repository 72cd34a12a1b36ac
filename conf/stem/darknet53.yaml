# YOLOv3's first two convolutions and block.
_target_: skyablate.nn.layers.darknet53_stem
_partial_: true
