# DySample (Liu et al., 2023): bilinear sampling at learned offsets.
_target_: skyablate.nn.upsampling.DySample
_partial_: true
groups: 4
