"""The `block` group: the module that every body, such as a C3, repeats.

Contract: `Block(channels, **options)` receives a channel count. `forward(x)` takes a tensor (batch, channels, h, w) and
returns a tensor of the same shape. The body adds the shortcut, and the `activation` option replaces every `nn.SiLU`.
"""

from skyablate.nn.blocks.bottleneck import Bottleneck, convolution
from skyablate.nn.blocks.double_conv import DoubleConv
from skyablate.nn.blocks.lmfem import LmFem

__all__ = ["Bottleneck", "DoubleConv", "LmFem", "convolution"]
