# Concatenation with LSA_YOLO's channel gate. +fusion.depthwise=false makes the 3x3 convolution dense.
_target_: skyablate.nn.fusion.Aff
_partial_: true
reduction: 16
