# Squeeze-and-excitation.
_target_: skyablate.nn.attention.SqueezeExcitation
_partial_: true
reduction: 16
