# YOLOv8's C2f, which merges the output of every block.
_target_: skyablate.nn.layers.C2f
_partial_: true
