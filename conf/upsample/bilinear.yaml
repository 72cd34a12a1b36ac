# Bilinear interpolation, as in FCN (Long et al., 2015).
_target_: skyablate.nn.upsampling.Bilinear
_partial_: true
