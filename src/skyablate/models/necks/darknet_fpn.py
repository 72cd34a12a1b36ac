"""The neck of YOLOv3 (Redmon and Farhadi, 2018) and of YOLOv4-tiny: top-down, with plain convolutions."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from skyablate.models.kit import Kit
from skyablate.nn.layers import ConvNorm, Slot
from skyablate.structures import Channels, Pyramid


def _build_trunk(in_channels: int, channels: int, pair_count: int) -> nn.Module:
    """Build a 1x1 convolution to `channels // 2`, then `pair_count` pairs of a 3x3 to `channels` and a 1x1 back."""
    layers = [ConvNorm(in_channels, channels // 2)]
    for _ in range(pair_count):
        layers += [ConvNorm(channels // 2, channels, 3), ConvNorm(channels, channels // 2)]
    return nn.Sequential(*layers)


class TrunkNode(nn.Module):
    """Fuses the upsampled trunk of the next coarser level with the backbone's feature map of this level."""

    def __init__(self, kit: Kit, coarse_channels: int, channels: int, pair_count: int) -> None:
        super().__init__()
        self.lateral = ConvNorm(coarse_channels, channels // 2)
        self.up = kit.upsample(channels // 2)
        self.resampled = Slot(channels // 2)
        self.fusion = kit.fusion([channels // 2, channels])
        self.trunk = _build_trunk(self.fusion.channels, channels, pair_count) if pair_count else nn.Identity()
        self.output = Slot(channels // 2 if pair_count else self.fusion.channels)

    def forward(self, coarse_trunk: Tensor, x: Tensor) -> Tensor:
        resampled = self.resampled(self.up(self.lateral(coarse_trunk)))
        return self.output(self.trunk(self.fusion([resampled, x])))


class DarknetFpn(nn.Module):
    """A half-width top-down trunk, from which a 3x3 convolution restores the channel count at each of `levels`."""

    def __init__(self, kit: Kit, channels: Channels, levels: Sequence[str], pairs: int) -> None:
        super().__init__()
        self.channels = {level: channels[level] for level in levels}
        *_, self.last_level = channels
        self.enter = _build_trunk(channels[self.last_level], channels[self.last_level], pairs)
        trunk_channels = {self.last_level: channels[self.last_level] // 2}
        self.top_down = nn.ModuleDict()
        for coarse, fine in pairwise(reversed(channels)):
            self.top_down[fine] = node = TrunkNode(kit, trunk_channels[coarse], channels[fine], pairs)
            trunk_channels[fine] = node.output.channels
        self.widen = nn.ModuleDict({level: ConvNorm(trunk_channels[level], channels[level], 3) for level in levels})

    def forward(self, pyramid: Pyramid) -> Pyramid:
        trunk = self.enter(pyramid[self.last_level])
        trunks = {self.last_level: trunk}
        for level, node in self.top_down.items():
            trunks[level] = trunk = node(trunk, pyramid[level])
        return {level: conv(trunks[level]) for level, conv in self.widen.items()}
