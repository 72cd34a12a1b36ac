# BiFPN's normalized weighted sum.
_target_: skyablate.nn.fusion.WeightedSum
_partial_: true
epsilon: 1.0e-4
