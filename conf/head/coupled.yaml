# One 1x1 convolution per level.
_target_: skyablate.models.CoupledHead
_partial_: true
