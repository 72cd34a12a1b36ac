# FPN's plain sum.
_target_: skyablate.nn.fusion.plain_sum.Sum
_partial_: true
