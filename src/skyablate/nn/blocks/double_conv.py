"""The block of YOLOv8, YOLO11 and YOLO26: the basic block of ResNet (He et al., 2016, figure 5)."""

from torch import Tensor, nn

from skyablate.nn.layers import ConvNorm


class DoubleConv(nn.Module):
    """A 3x3 convolution to `hidden_ratio` x `channels`, then a 3x3 back. The body supplies `hidden_ratio`."""

    def __init__(self, channels: int, hidden_ratio: float = 1.0) -> None:
        super().__init__()
        hidden_channels = max(int(channels * hidden_ratio), 1)
        self.mix = ConvNorm(channels, hidden_channels, 3)
        self.spread = ConvNorm(hidden_channels, channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.spread(self.mix(x))
