# Our half-width form of AWF, whose parameter count is close to the one that the paper states.
_target_: skyablate.nn.fusion.Awf
_partial_: true
light: true
own_share: 0.9  # the initial weight of each level in the mixture for that level
