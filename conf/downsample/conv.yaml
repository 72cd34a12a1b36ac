# A 3x3 convolution with a stride of 2 (Springenberg et al., 2015).
_target_: skyablate.nn.downsampling.StridedConv
_partial_: true
