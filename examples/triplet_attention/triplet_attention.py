"""Triplet attention (Misra et al., WACV 2021): a gate for each pair of the channel, row and column axes."""

import torch
from torch import Tensor, nn


class TripletAttention(nn.Module):
    """skyablate passes `channels`, which this module does not need, and the option file all other arguments."""

    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Conv2d(2, 1, kernel_size, padding=kernel_size // 2, bias=False), nn.BatchNorm2d(1))
            for _ in range(3)
        )

    def forward(self, x: Tensor) -> Tensor:
        """Map (batch, channels, height, width) to the same shape."""
        gates = []
        for axis, branch in enumerate(self.branches, start=1):
            # Each branch pools one axis, and computes a gate over the other two.
            pooled = torch.stack([x.amax(axis), x.mean(axis)], dim=1)
            gates.append(branch(pooled).sigmoid().squeeze(1).unsqueeze(axis))
        return x * sum(gates) / 3
