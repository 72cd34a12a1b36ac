"""The `stem` group, whose modules map (batch, 3, h, w) to (batch, channels, h / 2, w / 2)."""

from torch import Tensor, nn

from skyablate.nn.layers.bodies import Stack
from skyablate.nn.layers.channels_last import concatenate
from skyablate.nn.layers.conv_norm import ConvNorm


def strided_stem(channels: int, kernel: int) -> nn.Module:
    return ConvNorm(3, channels, kernel, 2)


def darknet53_stem(channels: int) -> nn.Module:
    """Build a convolution at full resolution, followed by a stage of one block."""
    return nn.Sequential(
        ConvNorm(3, channels // 2, 3),
        ConvNorm(channels // 2, channels, 3, 2),
        Stack(channels, channels, 1, shortcut=True),
    )


class Focus(ConvNorm):
    """Rearranges each 2x2 pixel patch into 12 channels (space-to-depth), then applies a 3x3 convolution."""

    def __init__(self, channels: int) -> None:
        super().__init__(12, channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(concatenate([x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)]))
