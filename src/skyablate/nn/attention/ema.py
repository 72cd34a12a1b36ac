"""EMA, the efficient multi-scale attention with cross-spatial learning (Ouyang et al., ICASSP 2023)."""

import math

from torch import Tensor, nn


class EfficientMultiScaleAttention(nn.Module):
    """Gates each cell of each channel group by the cross products of a 1x1 branch and a 3x3 branch.

    All groups share the weights. The group count is the greatest common divisor of `groups` and `channels`.
    """

    def __init__(self, channels: int, groups: int = 8) -> None:
        super().__init__()
        if groups < 1:
            raise ValueError(f"groups must be 1 or more, not {groups}")
        self.group_channels = width = channels // math.gcd(channels, groups)
        self.strip_conv = nn.Conv2d(width, width, 1)
        self.norm = nn.GroupNorm(width, width)
        self.local_conv = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        groups = x.reshape(-1, self.group_channels, *x.shape[2:])
        row_gate, column_gate = (self.strip_conv(groups.mean(axis, keepdim=True)).sigmoid() for axis in (3, 2))
        gated, local = self.norm(groups * row_gate * column_gate), self.local_conv(groups)
        logits = _compute_channel_weights(gated) * local + _compute_channel_weights(local) * gated
        return (groups * logits.sum(dim=1, keepdim=True).sigmoid().to(x.dtype)).reshape_as(x)


def _compute_channel_weights(x: Tensor) -> Tensor:
    """Return the softmax (n, channels, 1, 1) over the channel means of `x` (n, channels, h, w)."""
    return x.mean((2, 3), keepdim=True).softmax(dim=1)
