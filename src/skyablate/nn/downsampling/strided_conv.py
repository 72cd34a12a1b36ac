"""Downsampling by a strided convolution (Springenberg et al., Striving for Simplicity, 2015, section 2)."""

from skyablate.nn.layers import ConvNorm


class StridedConv(ConvNorm):
    """A 3x3 convolution with a stride of 2."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, 2)
