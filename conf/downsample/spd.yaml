# SPD-Conv (Sunkara and Luo, 2022): space-to-depth, then a convolution with a stride of 1.
_target_: skyablate.nn.downsampling.SpdConv
_partial_: true
kernel_size: 3
