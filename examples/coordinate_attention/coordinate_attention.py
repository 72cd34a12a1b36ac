"""Coordinate attention (Hou, Zhou and Feng, CVPR 2021): a gate for each row and each column of every channel."""

import torch
from torch import Tensor, nn


class CoordinateAttention(nn.Module):
    """skyablate passes `channels`, and the option file all other arguments."""

    def __init__(self, channels: int, reduction: int) -> None:
        super().__init__()
        hidden = max(channels // reduction, 8)
        self.shared = nn.Sequential(nn.Conv2d(channels, hidden, 1, bias=False), nn.BatchNorm2d(hidden), nn.Hardswish())
        self.row_logits = nn.Conv2d(hidden, channels, 1)
        self.column_logits = nn.Conv2d(hidden, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        """(batch, channels, height, width) to the same shape."""
        height, width = x.shape[2:]
        # One strip of height + width means, so that rows and columns share the batch norm's statistics.
        strip = torch.cat([x.mean(3), x.mean(2)], dim=2).unsqueeze(3)
        rows, columns = self.shared(strip).split([height, width], dim=2)
        return x * self.row_logits(rows).sigmoid() * self.column_logits(columns).sigmoid().transpose(2, 3)
