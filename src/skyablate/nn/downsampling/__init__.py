"""The `downsample` group: the module that halves the resolution before a stage, and on a neck's bottom-up path.

Contract: `Downsample(in_channels, out_channels, **options)` receives two channel counts. `forward(x)` maps
(batch, in_channels, h, w) to (batch, out_channels, h / 2, w / 2). `h` and `w` are even.
"""

from skyablate.nn.downsampling.spd import SpdConv
from skyablate.nn.downsampling.strided_conv import StridedConv

__all__ = ["SpdConv", "StridedConv"]
