# BottleneckCSP: YOLOv5 release 3.
_target_: skyablate.nn.layers.C3
_partial_: true
transition: true
