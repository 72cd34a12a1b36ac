# Concatenation.
_target_: skyablate.nn.fusion.Concat
_partial_: true
