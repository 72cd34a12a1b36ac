"""Spatial pyramid pooling (He et al., 2015), which the YOLO family uses to enlarge the receptive field."""

from torch import Tensor, nn

from skyablate.nn.kernels.window_pooling import SeparableMaxPool2d
from skyablate.nn.layers.channels_last import concatenate
from skyablate.nn.layers.conv_norm import ConvNorm


class PyramidPooling(nn.Module):
    """Max pooling over 5, 9 and 13 cells, computed by three consecutive 5x5 pools. Preserves the input shape.

    SPP and SPPF compute the same function. SPP runs before the last stage's body (`before_body`), and SPPF after it.
    As in YOLO26, `linear_entry` omits the first activation, and `residual` adds the input to the output.
    """

    def __init__(
        self, channels: int, before_body: bool = False, linear_entry: bool = False, residual: bool = False
    ) -> None:
        super().__init__()
        self.before_body, self.residual = before_body, residual
        self.enter = ConvNorm(channels, channels // 2, linear=linear_entry)
        self.pool = SeparableMaxPool2d(5)
        self.merge = ConvNorm(4 * (channels // 2), channels)

    def forward(self, x: Tensor) -> Tensor:
        features = [self.enter(x)]
        for _ in range(3):
            features.append(self.pool(features[-1]))
        y = self.merge(concatenate(features))
        return x + y if self.residual else y
