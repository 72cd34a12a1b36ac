"""AWF, the adaptive weighted fusion of MSA-YOLO, applied to the neck's output pyramid.

The form in the paper's text has four times the parameters that the paper reports. `light` is our form with about the
reported count: it fuses at half width, downsamples with depthwise convolutions, and restores the width with a 1x1
convolution. The paper downsamples with "a stride-2 max pooling and a 3x3 convolution". With `max_pool` the pooling does
all of the downsampling. Otherwise the convolution has stride 2, and the pooling supplies any further factor.
"""

import torch
from torch import Tensor, nn

from skyablate.nn.layers import ConvNorm
from skyablate.nn.layers.channels_last import concatenate
from skyablate.structures import Channels, Pyramid, get_stride


def _build_resampler(
    in_channels: int, out_channels: int, stride_ratio: float, light: bool, max_pool: bool
) -> nn.Module:
    """Build the resampling from a source level to a level whose stride is `stride_ratio` times the source stride."""
    if stride_ratio < 1:
        upsample = nn.Upsample(scale_factor=1 / stride_ratio, mode="bilinear")
        return nn.Sequential(ConvNorm(in_channels, out_channels), upsample)
    if stride_ratio == 1:
        return ConvNorm(in_channels, out_channels) if light else nn.Identity()
    conv_stride = 1 if max_pool else 2
    pool = nn.MaxPool2d(int(stride_ratio) // conv_stride) if stride_ratio > conv_stride else nn.Identity()
    if light:
        depthwise = ConvNorm(in_channels, in_channels, 3, conv_stride, groups=in_channels)
        return nn.Sequential(pool, depthwise, ConvNorm(in_channels, out_channels))
    return nn.Sequential(pool, ConvNorm(in_channels, out_channels, 3, conv_stride))


class LevelMixture(nn.Module):
    """One output level: at each cell, a softmax-weighted sum of all levels."""

    def __init__(self, channels: Channels, level: str, light: bool, self_weight: float, max_pool: bool) -> None:
        super().__init__()
        width = channels[level] // 2 if light else channels[level]
        self.resample = nn.ModuleDict()
        for source, in_channels in channels.items():
            stride_ratio = get_stride(level) / get_stride(source)
            self.resample[source] = _build_resampler(in_channels, width, stride_ratio, light, max_pool)
        self.weigh = nn.Conv2d(width * len(channels), len(channels), 1)
        # With random initial weights, the softmax saturates early, often on a blurred coarser level.
        weights = [self_weight if source == level else (1 - self_weight) / (len(channels) - 1) for source in channels]
        nn.init.zeros_(self.weigh.weight)
        self.weigh.bias = nn.Parameter(torch.tensor(weights).log())
        self.restore = ConvNorm(width, channels[level]) if light else nn.Identity()

    def forward(self, pyramid: Pyramid) -> Tensor:
        feature_maps = [resample(pyramid[source]) for source, resample in self.resample.items()]
        weights = self.weigh(concatenate(feature_maps)).softmax(dim=1).split(1, dim=1)
        first, *rest = (x * weight for x, weight in zip(feature_maps, weights, strict=True))
        return self.restore(sum(rest, first))


class Awf(nn.ModuleDict):
    """At initialization, each level has the weight `own_share` in its mixture, and the others have equal weights."""

    def __init__(self, channels: Channels, light: bool = False, own_share: float = 0.9, max_pool: bool = False) -> None:
        if not 0 < own_share < 1:
            raise ValueError(f"own_share must be between 0 and 1, not {own_share}")
        super().__init__({level: LevelMixture(channels, level, light, own_share, max_pool) for level in channels})

    def forward(self, pyramid: Pyramid) -> Pyramid:
        return {level: mixture(pyramid) for level, mixture in self.items()}
