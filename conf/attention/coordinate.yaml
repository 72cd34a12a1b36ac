# Coordinate attention: a gate per row and per column (Hou et al., CVPR 2021).
_target_: skyablate.nn.attention.CoordinateAttention
_partial_: true
reduction: 32
