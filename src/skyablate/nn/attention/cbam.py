"""The convolutional block attention module (Woo et al., 2018, eq. 1-3)."""

import torch
from torch import Tensor, nn

from skyablate.nn.attention.se import build_excitation
from skyablate.nn.layers.channels_last import CHANNELS, COLUMNS, ROWS, broadcast_channels_last, reduce_max, reduce_mean


class SpatialLogits(nn.Module):
    """Eq. 3 without its sigmoid: maps (batch, channels, h, w) to (batch, 1, h, w)."""

    def __init__(self, kernel_size: int = 7) -> None:
        super().__init__()
        if kernel_size < 1 or kernel_size % 2 == 0:
            raise ValueError(f"kernel must be a positive odd number, not {kernel_size}")
        self.conv = nn.Conv2d(2, 1, kernel_size, padding=kernel_size // 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(torch.cat([reduce_mean(x, CHANNELS), reduce_max(x, CHANNELS)], dim=1))


class Cbam(nn.Module):
    """A channel gate from each channel's mean and maximum, then a spatial gate."""

    def __init__(self, channels: int, reduction: int = 16, kernel: int = 7) -> None:
        super().__init__()
        self.excite = build_excitation(channels, reduction)
        self.spatial = SpatialLogits(kernel)

    def compute_channel_gate(self, x: Tensor) -> Tensor:
        """Return the gate (batch, channels, 1, 1) of eq. 2 for `x` (batch, channels, h, w)."""
        means, maxima = reduce_mean(x, ROWS, COLUMNS).flatten(1), reduce_max(x, ROWS, COLUMNS).flatten(1)
        return (self.excite(means) + self.excite(maxima)).sigmoid()[..., None, None]

    def forward(self, x: Tensor) -> Tensor:
        x = x * broadcast_channels_last(self.compute_channel_gate(x), x)
        return x * self.spatial(x).sigmoid()
