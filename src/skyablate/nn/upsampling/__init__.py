"""The `upsample` group: the module that doubles the resolution on a neck's top-down path.

Contract: `Upsample(channels, **options)` receives a channel count. `forward(x)` maps (batch, channels, h, w) to
(batch, channels, 2 h, 2 w).
"""

from skyablate.nn.upsampling.bilinear import Bilinear
from skyablate.nn.upsampling.dysample import DySample
from skyablate.nn.upsampling.nearest import Nearest

__all__ = ["Bilinear", "DySample", "Nearest"]
