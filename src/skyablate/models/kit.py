"""The scale and the component constructors that backbones, necks and heads receive."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from skyablate.nn.downsampling import StridedConv
from skyablate.nn.layers import BodySite
from skyablate.nn.upsampling import Nearest
from skyablate.structures import BlockFactory


class Kit(NamedTuple):
    width: float  # the multiplier of channel counts
    depth: float  # the multiplier of block counts
    stem: Callable[[int], nn.Module]  # stem(channels) maps (batch, 3, h, w) to (batch, channels, h / 2, w / 2)
    body: Callable[..., nn.Module]  # body(in_channels, out_channels, depth, shortcut=bool) preserves h and w
    pool: BlockFactory | None  # pool(channels) preserves the shape
    fusion: Callable[[Sequence[int]], Any]  # fusion(in_channels); see `skyablate.nn.fusion`
    upsample: Callable[[int], nn.Module] = Nearest  # upsample(channels) doubles h and w
    downsample: Callable[[int, int], nn.Module] = StridedConv  # downsample(in_channels, out_channels) halves h and w
    max_channels: int | None = None  # caps channel counts before `width` applies
    is_large_scale: bool = False
    node_widths: Mapping[str, int] | None = None  # set if the neck has no lateral convolutions; see `PathAggregation`

    def scale_channels(self, base_channels: float) -> int:
        """Return `base_channels`, capped at `max_channels`, x `width`, rounded up to a multiple of 8."""
        return math.ceil(min(base_channels, self.max_channels or math.inf) * self.width / 8) * 8

    def scale_depth(self, base_depth: int) -> int:
        """Return `base_depth` x `depth`, rounded, and at least 1."""
        return max(round(base_depth * self.depth), 1)

    def build_body(self, site_name: str, in_channels: int, out_channels: int, depth: int, shortcut: bool) -> nn.Module:
        """Build the body at `site_name` (see `BodySite`), with `depth` blocks at a scale of 1."""
        site = BodySite(site_name, self.is_large_scale)
        return self.body(in_channels, out_channels, self.scale_depth(depth), shortcut=shortcut, site=site)
