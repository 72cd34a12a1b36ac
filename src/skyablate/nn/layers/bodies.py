"""The `body` group, which repeats the block in a stage or a neck node, and the slots for blocks and attention."""

from torch import Tensor, nn

from skyablate.nn.layers.channels_last import concatenate
from skyablate.nn.layers.conv_norm import ConvNorm


class Slot(nn.Identity):
    """A named identity that a placement can replace, so that inserting attention changes no other weight key."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels


class BlockSlot(Slot):
    """A slot that the `block` option always replaces. The block receives those `hints` that are its parameters."""

    def __init__(self, channels: int, **hints: float) -> None:
        super().__init__(channels)
        self.hints = hints


class Unit(nn.Module):
    """One block with an attention slot. The shortcut is added here, so that a block needs only its channel count."""

    def __init__(self, channels: int, shortcut: bool, block: nn.Module | None = None) -> None:
        super().__init__()
        self.block = BlockSlot(channels) if block is None else block
        self.attention = Slot(channels)
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        y = self.attention(self.block(x))
        return x + y if self.shortcut else y


class Body(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.channels = out_channels if in_channels == out_channels else None


class C3(Body):
    """Passes half of the channels through `depth` blocks, and the rest around them (Wang et al., CSPNet, 2020).

    With `transition`, a 1x1 convolution follows the blocks: this is BottleneckCSP of YOLOv5 release 3, whose
    single batch norm over both halves is equivalent to the two used here.
    """

    def __init__(
        self, in_channels: int, out_channels: int, depth: int, *, shortcut: bool, transition: bool = False
    ) -> None:
        super().__init__(in_channels, out_channels)
        hidden_channels = out_channels // 2
        self.enter = ConvNorm(in_channels, hidden_channels)
        self.units = nn.Sequential(*(Unit(hidden_channels, shortcut) for _ in range(depth)))
        self.transition = ConvNorm(hidden_channels, hidden_channels) if transition else nn.Identity()
        self.bypass = ConvNorm(in_channels, hidden_channels)
        self.merge = ConvNorm(2 * hidden_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(concatenate([self.transition(self.units(self.enter(x))), self.bypass(x)]))


class Stack(Body):
    """Applies `depth` blocks to all channels, as in Darknet-53 (Redmon and Farhadi, 2018)."""

    def __init__(self, in_channels: int, out_channels: int, depth: int, *, shortcut: bool) -> None:
        super().__init__(in_channels, out_channels)
        self.enter = nn.Identity() if in_channels == out_channels else ConvNorm(in_channels, out_channels)
        self.units = nn.Sequential(*(Unit(out_channels, shortcut) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        return self.units(self.enter(x))
