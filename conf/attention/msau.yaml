# MSA-YOLO's four scales, weighted per channel and cell. +attention.merge=false omits our closing 1x1 convolution.
_target_: skyablate.nn.attention.Msau
_partial_: true
reduction: 16
