"""The plain blocks of the YOLO family."""

from torch import Tensor, nn

from skyablate.nn.layers import ConvNorm


class Bottleneck(nn.Module):
    """A 1x1 convolution to `expansion` x `channels`, then a 3x3 back. YOLOv5 uses 1, and Darknet-53 uses 0.5."""

    def __init__(self, channels: int, expansion: float = 1.0) -> None:
        super().__init__()
        if (hidden_channels := round(channels * expansion)) < 1:
            raise ValueError(f"expansion={expansion} rounds {channels} channels to fewer than 1 hidden channel")
        self.mix = ConvNorm(channels, hidden_channels)
        self.spread = ConvNorm(hidden_channels, channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.spread(self.mix(x))


def convolution(channels: int) -> nn.Module:
    """Build one 3x3 convolution, as in YOLOv4-tiny."""
    return ConvNorm(channels, channels, 3)
