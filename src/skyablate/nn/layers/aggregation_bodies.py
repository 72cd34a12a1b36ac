"""The bodies of YOLOv8, YOLO11 and YOLO26, which merge the output of every unit (Wang et al., ELAN, 2022)."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import Tensor, nn

from skyablate.nn.layers.bodies import C3, BlockSlot, Body, Unit
from skyablate.nn.layers.channels_last import concatenate, split_halves
from skyablate.nn.layers.conv_norm import ConvNorm
from skyablate.nn.layers.self_attention import TransformerBlock

NESTED_DEPTH = 2
# As in the narrowest C3. A block such as LM-fem divides its channels among four branches.
MIN_BLOCK_CHANNELS = 4


class BodySite(NamedTuple):
    """Where a body is. It is passed to the bodies that have a `site` parameter."""

    name: str = ""  # `backbone.<level>`, `top_down.<level>`, `bottom_up.<level>`, or `bottom_up.last` for the last node
    is_large_scale: bool = False  # the key `scale.large`

    def matches_any(self, patterns: Sequence[str]) -> bool:
        if isinstance(patterns, str):
            raise ValueError(f"the sites must be a list, such as [{patterns}]")
        return any(fnmatchcase(self.name, pattern) for pattern in patterns)


class _AggregationBody(Body):
    """Splits a 1x1 convolution's output in halves, passes one through `depth` units, and merges all the results."""

    def __init__(
        self, in_channels: int, out_channels: int, hidden_channels: int, depth: int, build_unit: Callable[[], nn.Module]
    ) -> None:
        super().__init__(in_channels, out_channels)
        self.enter = ConvNorm(in_channels, 2 * hidden_channels)
        self.units = nn.ModuleList(build_unit() for _ in range(depth))
        self.merge = ConvNorm((2 + depth) * hidden_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        features = list(split_halves(self.enter(x)))
        for unit in self.units:
            features.append(unit(features[-1]))
        return self.merge(concatenate(features))


class C2f(_AggregationBody):
    """YOLOv8's body (Jocher et al., 2023), whose units are blocks on half of the output channels."""

    def __init__(self, in_channels: int, out_channels: int, depth: int, *, shortcut: bool) -> None:
        hidden_channels = out_channels // 2
        super().__init__(in_channels, out_channels, hidden_channels, depth, lambda: Unit(hidden_channels, shortcut))


class C3k2(_AggregationBody):
    """YOLO11's body (Jocher and Qiu, 2024): a C2f whose units depend on its `site`, and always have shortcuts.

    `narrow`, `nested` and `attended` are glob patterns of sites. At a `narrow` site, the units have a quarter of the
    output channels. At a `nested` site, and everywhere at a large scale, a unit is a C3 of two blocks. At an `attended`
    site there is one unit: a block, then a transformer block.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        depth: int,
        *,
        shortcut: bool,
        narrow: Sequence[str],
        nested: Sequence[str],
        attended: Sequence[str],
        site: BodySite = BodySite(),  # noqa: B008 (immutable)
    ) -> None:
        is_attended = site.matches_any(attended)
        is_nested = not is_attended and (site.is_large_scale or site.matches_any(nested))
        channels = max(out_channels // (4 if site.matches_any(narrow) else 2), MIN_BLOCK_CHANNELS * (1 + is_nested))

        def build_unit() -> nn.Module:
            if is_nested:
                return Unit(channels, False, C3(channels, channels, NESTED_DEPTH, shortcut=True))
            unit = Unit(channels, True, BlockSlot(channels, hidden_ratio=0.5))
            return nn.Sequential(unit, TransformerBlock(channels)) if is_attended else unit

        super().__init__(in_channels, out_channels, channels, 1 if is_attended else depth, build_unit)
