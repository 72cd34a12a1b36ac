# Blocks at full width: YOLOv3.
_target_: skyablate.nn.layers.Stack
_partial_: true
