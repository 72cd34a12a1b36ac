"""BiFPN's fast normalized fusion (Tan et al., 2020; CSPBiA-YOLO eq. 6; high-altitude YOLOv5 eq. 11, 12).

Deviation: all levels of EfficientDet have one channel count and YOLOv5's do not, so inputs are projected as in `Sum`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from skyablate.nn.fusion.plain_sum import Sum


class WeightedSum(Sum):
    """sum(w_i x_i) / (sum(w_i) + epsilon), with one learned weight per input, clamped at 0."""

    def __init__(self, in_channels: Sequence[int], epsilon: float = 1e-4) -> None:
        super().__init__(in_channels)
        self.epsilon = epsilon
        self.weights = nn.Parameter(torch.ones(len(in_channels)))

    def forward(self, feature_maps: list[Tensor]) -> Tensor:
        weights = self.weights.relu()
        weights = weights / (weights.sum() + self.epsilon)
        first, *rest = (project(x) * w for project, x, w in zip(self.widen, feature_maps, weights, strict=True))
        return sum(rest, first)
