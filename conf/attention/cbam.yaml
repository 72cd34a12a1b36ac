# A channel gate, then a spatial gate.
_target_: skyablate.nn.attention.Cbam
_partial_: true
reduction: 16
kernel: 7
