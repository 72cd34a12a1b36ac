"""The Darknet backbones of the YOLO family."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from skyablate.models.kit import Kit
from skyablate.nn.layers import Body, C2Psa, ConvNorm, Slot, Stack, Unit
from skyablate.nn.layers.channels_last import concatenate
from skyablate.structures import Channels, Pyramid, get_stride, list_levels


class Stage(nn.Module):
    """Applies `down`, then `body`. The last stage adds a `pool`, first if it sets `before_body`, and then `psa`."""

    def __init__(
        self, down: nn.Module, body: nn.Module, pool: nn.Module | None = None, psa: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.down, self.body, self.pool = down, body, nn.Identity() if pool is None else pool
        self.pool_before_body = getattr(pool, "before_body", False)
        self.psa = nn.Identity() if psa is None else psa

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return self.psa(self.body(self.pool(x)) if self.pool_before_body else self.pool(self.body(x)))


class Darknet(nn.Module):
    """The backbone from YOLOv3 to YOLO26, whose versions differ in stem, body, block, pooling and depths.

    `widths` and `depths` apply at a scale of 1. `with_p6` overrides them if there is a stride-64 stage.
    At the levels in `entry_widths`, a stage downsamples to that width, and its body widens the result. `psa_depth` is
    the depth of a C2PSA after the last stage, and 0 omits it.
    """

    def __init__(
        self,
        kit: Kit,
        levels: Sequence[str],
        widths: Mapping[str, int],
        depths: Mapping[str, int],
        with_p6: Mapping[str, Mapping[str, int]],
        last_shortcuts: bool,
        entry_widths: Mapping[str, int] | None = None,
        psa_depth: int = 0,
    ) -> None:
        super().__init__()
        self.stage_names = list_levels(levels[-1])
        if "p6" in levels:
            widths, depths = {**widths, **with_p6["widths"]}, {**depths, **with_p6["depths"]}
        in_channels = kit.scale_channels(widths["stem"])
        self.stem = kit.stem(in_channels)
        for level in self.stage_names:
            channels, is_last = kit.scale_channels(widths[level]), level == levels[-1]
            entry_channels = kit.scale_channels((entry_widths or {}).get(level, widths[level]))
            shortcut = last_shortcuts or not is_last
            body = kit.build_body(f"backbone.{level}", entry_channels, channels, depths[level], shortcut)
            pool = kit.pool(channels) if is_last and kit.pool else None
            psa = C2Psa(channels, kit.scale_depth(psa_depth)) if is_last and psa_depth else None
            self.add_module(level, Stage(kit.downsample(in_channels, entry_channels), body, pool, psa))
            in_channels = channels
        self.channels: Channels = {level: kit.scale_channels(widths[level]) for level in levels}
        self.outputs = nn.ModuleDict({level: Slot(self.channels[level]) for level in levels})

    def forward(self, images: Tensor) -> Pyramid:
        x, pyramid = self.stem(images), {}
        for level in self.stage_names:
            x = self.get_submodule(level)(x)
            if level in self.outputs:
                pyramid[level] = self.outputs[level](x)
        return pyramid


class PartialAggregation(Body):
    """Passes the second half of the channels through two blocks, and merges the outputs of both."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels)
        self.units = nn.ModuleList(Unit(channels // 2, shortcut=False) for _ in range(2))
        self.merge = ConvNorm(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.units[0](x.chunk(2, dim=1)[1])
        return self.merge(concatenate([self.units[1](x), x]))


class AggregationStage(nn.Module):
    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.enter = ConvNorm(in_channels, channels, 3)
        self.body = PartialAggregation(channels)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output (batch, channels, h, w) and the next stage's input (batch, 2 channels, h / 2, w / 2)."""
        x = self.enter(x)
        features = self.body(x)
        return features, F.max_pool2d(concatenate([x, features]), 2)


class TinyDarknet(nn.Module):
    """YOLOv4-tiny's backbone (Wang et al., Scaled-YOLOv4, 2021): 16 x stride channels per level, and a fixed body."""

    def __init__(self, kit: Kit, levels: Sequence[str]) -> None:
        super().__init__()
        *self.stage_names, self.last_level = list_levels(levels[-1])
        widths = {level: kit.scale_channels(16 * get_stride(level)) for level in list_levels(self.last_level)}
        channels = widths["p2"]
        self.stem = kit.stem(kit.scale_channels(32))
        self.down = kit.downsample(kit.scale_channels(32), channels)
        for level in self.stage_names:
            self.add_module(level, AggregationStage(channels, widths[level]))
            channels = 2 * widths[level]
        pool = kit.pool(channels) if kit.pool else None
        self.add_module(self.last_level, Stage(nn.Identity(), Stack(channels, channels, 1, shortcut=False), pool))
        self.channels: Channels = {level: channels if level == self.last_level else widths[level] for level in levels}
        self.outputs = nn.ModuleDict({level: Slot(self.channels[level]) for level in levels})

    def forward(self, images: Tensor) -> Pyramid:
        x, features = self.down(self.stem(images)), {}
        for level in self.stage_names:
            features[level], x = self.get_submodule(level)(x)
        features[self.last_level] = self.get_submodule(self.last_level)(x)
        return {level: slot(features[level]) for level, slot in self.outputs.items()}
