# LSA_YOLO's gates per row and per column. +attention.depthwise=false makes the convolutions dense.
_target_: skyablate.nn.attention.Ecam
_partial_: true
