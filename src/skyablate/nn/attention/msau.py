"""MSAU, the multi-scale attention unit of MSA-YOLO.

Deviation: the paper's group counts are 1, 2, 3 and 4, but 3 divides no channel count, so they are 1, 2, 2 and 4.
Assumption: each split has a separate SE and spatial branch. The paper's text ends with the concatenation. The 1x1
convolution after it (`merge`) is our addition, which brings the cost close to the stated parameters and GFLOPs.
"""

import math

import torch
from torch import Tensor, nn

from skyablate.nn.attention.cbam import SpatialLogits
from skyablate.nn.attention.se import SqueezeExcitation
from skyablate.nn.layers import ConvNorm
from skyablate.nn.layers.channels_last import broadcast_channels_last, concatenate

KERNEL_SIZES_AND_GROUPS = ((3, 1), (5, 2), (7, 2), (9, 4))


class Msau(nn.Module):
    """Convolves four channel splits at four kernel sizes, and weights them by a softmax per channel and per cell."""

    def __init__(self, channels: int, reduction: int = 16, merge: bool = True) -> None:
        super().__init__()
        if channels % 4:
            raise ValueError(f"{channels} channels cannot be split into four equal parts")
        width = channels // 4
        self.scales = nn.ModuleList(
            nn.Conv2d(width, width, kernel_size, padding=kernel_size // 2, groups=math.gcd(groups, width), bias=False)
            for kernel_size, groups in KERNEL_SIZES_AND_GROUPS
        )
        self.channel = nn.ModuleList(SqueezeExcitation(width, reduction) for _ in self.scales)
        self.spatial = nn.ModuleList(SpatialLogits() for _ in self.scales)
        self.merge = ConvNorm(channels, channels, linear=True) if merge else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        splits = [conv(split) for conv, split in zip(self.scales, x.chunk(4, dim=1), strict=True)]
        channel_logits = torch.stack([se.compute_logits(y) for se, y in zip(self.channel, splits, strict=True)])  # type: ignore[operator]
        cell_logits = torch.stack([spatial(y) for spatial, y in zip(self.spatial, splits, strict=True)])
        gates = zip(splits, channel_logits.sigmoid().softmax(dim=0), cell_logits.sigmoid().softmax(dim=0), strict=True)
        return self.merge(concatenate([y * broadcast_channels_last(channel, y) * cell for y, channel, cell in gates]))
