"""The `attention` group. The `placement` group selects the sites at which the module is inserted.

Contract: `Attention(channels, **options)` receives the channel count of its site. `forward(x)` takes a tensor (batch,
channels, h, w) of any height and width, and returns a tensor of the same shape. Use `mean` and `amax` for global
pooling: adaptive pooling has no deterministic backward pass on CUDA, and exports to ONNX for one input size only.
"""

from skyablate.nn.attention.cbam import Cbam
from skyablate.nn.attention.coordinate import CoordinateAttention
from skyablate.nn.attention.ecam import Ecam
from skyablate.nn.attention.ema import EfficientMultiScaleAttention
from skyablate.nn.attention.msau import Msau
from skyablate.nn.attention.se import SqueezeExcitation
from skyablate.nn.attention.seca import Seca
from skyablate.nn.attention.simam import SimAm

__all__ = [
    "Cbam",
    "CoordinateAttention",
    "Ecam",
    "EfficientMultiScaleAttention",
    "Msau",
    "Seca",
    "SimAm",
    "SqueezeExcitation",
]
