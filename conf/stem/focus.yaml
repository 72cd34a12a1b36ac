# Space-to-depth: YOLOv5 up to release 5, and YOLOX.
_target_: skyablate.nn.layers.Focus
_partial_: true
