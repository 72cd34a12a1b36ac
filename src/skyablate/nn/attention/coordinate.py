"""Coordinate attention (Hou, Zhou and Feng, CVPR 2021, eq. 4-9).

Assumption: the non-linearity of eq. 6 is the model's activation.
"""

import torch
from torch import Tensor, nn

from skyablate.nn.attention.se import count_hidden_units
from skyablate.nn.layers import ConvNorm
from skyablate.nn.layers.channels_last import COLUMNS, ROWS, broadcast_channels_last, reduce_mean


class CoordinateAttention(nn.Module):
    """Gates each row and each column of every channel, by a function of that row's or column's channel means."""

    def __init__(self, channels: int, reduction: int = 32) -> None:
        super().__init__()
        hidden_channels = count_hidden_units(channels, reduction)
        self.reduce = ConvNorm(channels, hidden_channels)
        self.rows = nn.Conv2d(hidden_channels, channels, 1)
        self.columns = nn.Conv2d(hidden_channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        height = x.shape[2]
        # In one strip (batch, channels, 1, h + w), rows and columns share the statistics of the batch norm.
        strip = self.reduce(torch.cat([reduce_mean(x, COLUMNS).transpose(2, 3), reduce_mean(x, ROWS)], dim=3))
        row_gate = self.rows(strip[..., :height]).sigmoid().transpose(2, 3)
        column_gate = self.columns(strip[..., height:]).sigmoid()
        return x * broadcast_channels_last(row_gate, x) * broadcast_channels_last(column_gate, x)
