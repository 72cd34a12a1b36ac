"""Necks made of fusion nodes: FPN (Lin et al., 2017), PAN (Liu et al., 2018) and BiFPN (Tan et al., 2020)."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from torch import Tensor, nn

from skyablate.models.kit import Kit
from skyablate.nn.layers import ConvNorm, Slot
from skyablate.structures import Channels, Pyramid


class FusionNode(nn.Module):
    """Fuses a feature map that was resampled from an adjacent level with those of this level, then applies a body."""

    def __init__(
        self,
        kit: Kit,
        site_name: str,
        in_channels: Sequence[int],
        out_channels: int,
        depth: int,
        shortcut: bool = False,
    ) -> None:
        super().__init__()
        self.resampled = Slot(in_channels[0])
        self.fusion = kit.fusion(in_channels)
        self.body = kit.build_body(site_name, self.fusion.channels, out_channels, depth, shortcut)
        self.output = Slot(out_channels)

    def forward(self, resampled: Tensor, *same_level: Tensor) -> Tensor:
        return self.output(self.body(self.fusion([self.resampled(resampled), *same_level])))


class PathAggregation(nn.Module):
    """A top-down pass (FPN) and, with `bottom_up`, a bottom-up pass (PAN) to the last of `levels`.

    A bottom-up node receives the lateral output of its level. At the levels in `skips` it receives the top-down output
    and the backbone's feature map instead (BiFPN), except at the coarsest level, which has no top-down node.

    With `kit.node_widths`, as from YOLOv8 on, no lateral convolution reduces a map before it is upsampled. A node's
    width is then the smaller of that width and the backbone's.
    """

    def __init__(
        self, kit: Kit, channels: Channels, levels: Sequence[str], depth: int, bottom_up: bool, skips: Sequence[str]
    ) -> None:
        super().__init__()
        self.top_down_edges = list(pairwise(channels))[::-1]
        self.bottom_up_edges = list(pairwise(levels)) if bottom_up else []
        self.skip_levels = set(skips) & set(list(channels)[:-1])
        self.lateral, self.up, self.top_down = nn.ModuleDict(), nn.ModuleDict(), nn.ModuleDict()
        self.down, self.bottom_up = nn.ModuleDict(), nn.ModuleDict()
        node_channels, feature_channels, lateral_channels = dict(channels), dict(channels), {}
        if kit.node_widths:
            node_channels = {
                level: min(kit.scale_channels(kit.node_widths[level]), channels[level]) for level in channels
            }
        for fine, coarse in self.top_down_edges:
            lateral_channels[coarse] = feature_channels[coarse] if kit.node_widths else channels[fine]
            self.lateral[coarse] = nn.Identity() if kit.node_widths else ConvNorm(channels[coarse], channels[fine])
            self.up[coarse] = kit.upsample(lateral_channels[coarse])
            in_channels, feature_channels[fine] = [lateral_channels[coarse], channels[fine]], node_channels[fine]
            self.top_down[fine] = FusionNode(kit, f"top_down.{fine}", in_channels, node_channels[fine], depth)
        for fine, coarse in self.bottom_up_edges:
            is_skip = coarse in self.skip_levels
            same_level = [feature_channels[coarse], channels[coarse]] if is_skip else [lateral_channels[coarse]]
            in_channels, feature_channels[coarse] = [node_channels[fine], *same_level], node_channels[coarse]
            site_name = f"bottom_up.{'last' if coarse == levels[-1] else coarse}"
            self.down[fine] = kit.downsample(node_channels[fine], node_channels[fine])
            self.bottom_up[coarse] = FusionNode(kit, site_name, in_channels, node_channels[coarse], depth)
        self.channels = {level: feature_channels[level] for level in levels}

    def forward(self, pyramid: Pyramid) -> Pyramid:
        features, laterals = dict(pyramid), {}
        for fine, coarse in self.top_down_edges:
            laterals[coarse] = self.lateral[coarse](features[coarse])
            features[fine] = self.top_down[fine](self.up[coarse](laterals[coarse]), pyramid[fine])
        for fine, coarse in self.bottom_up_edges:
            same_level = [features[coarse], pyramid[coarse]] if coarse in self.skip_levels else [laterals[coarse]]
            features[coarse] = self.bottom_up[coarse](self.down[fine](features[fine]), *same_level)
        return {level: features[level] for level in self.channels}


class LightNeck(nn.Module):
    """An FPN with residual bodies, whose `widths` and `depths` (at a scale of 1) are independent of the backbone.

    Channels are reduced before upsampling, so the finest level, which is the most expensive, can have the fewest.
    """

    def __init__(
        self, kit: Kit, channels: Channels, levels: Sequence[str], widths: Mapping[str, int], depths: Mapping[str, int]
    ) -> None:
        super().__init__()
        widths = {level: kit.scale_channels(widths[level]) for level in channels}
        self.channels = {level: widths[level] for level in levels}
        self.top_down_edges = list(pairwise(channels))[::-1]
        self.last_level = last_level = list(channels)[-1]
        self.lateral = nn.ModuleDict({level: ConvNorm(channels[level], widths[level]) for level in channels})
        self.top = kit.body(widths[last_level], widths[last_level], kit.scale_depth(depths[last_level]), shortcut=True)
        self.narrow, self.up, self.top_down = nn.ModuleDict(), nn.ModuleDict(), nn.ModuleDict()
        for fine, coarse in self.top_down_edges:
            self.narrow[coarse] = ConvNorm(widths[coarse], widths[fine])
            self.up[coarse] = kit.upsample(widths[fine])
            in_channels = [widths[fine]] * 2
            self.top_down[fine] = FusionNode(kit, f"top_down.{fine}", in_channels, widths[fine], depths[fine], True)

    def forward(self, pyramid: Pyramid) -> Pyramid:
        features = {level: lateral(pyramid[level]) for level, lateral in self.lateral.items()}
        features[self.last_level] = self.top(features[self.last_level])
        for fine, coarse in self.top_down_edges:
            upsampled = self.up[coarse](self.narrow[coarse](features[coarse]))
            features[fine] = self.top_down[fine](upsampled, features[fine])
        return {level: features[level] for level in self.channels}
