"""DySample (Liu et al., Learning to Upsample by Learning to Sample, 2023, section 3.2), with the static scope factor.

It gathers the four neighbors of each point itself, because `grid_sample` has no deterministic backward pass on CUDA.
"""

import math

import torch
from torch import Tensor, nn

# Limits the overlap between the sampling ranges of adjacent points (eq. 4).
SCOPE_FACTOR = 0.25


class DySample(nn.Module):
    """Samples each of `groups` channel groups at the points of bilinear upsampling plus offsets that it predicts."""

    def __init__(self, channels: int, groups: int = 4) -> None:
        super().__init__()
        if groups < 1:
            raise ValueError(f"groups must be at least 1, not {groups}")
        self.groups = math.gcd(groups, channels)
        self.offset = nn.Conv2d(channels, 2 * self.groups * 4, 1)
        nn.init.normal_(self.offset.weight, std=0.001)
        nn.init.zeros_(self.offset.get_parameter("bias"))

    def forward(self, x: Tensor) -> Tensor:
        batch_size, channels, height, width = x.shape
        # The x and y offsets in input cells, each (batch, 2 h, 2 w, groups).
        offsets = nn.functional.pixel_shuffle(self.offset(x).float(), 2).permute(0, 2, 3, 1) * SCOPE_FACTOR
        left, right, x_weight = _find_neighbors(offsets[..., : self.groups], width, (-1, 1))
        top, bottom, y_weight = _find_neighbors(offsets[..., self.groups :], height, (-1, 1, 1))
        values = x.permute(0, 2, 3, 1).reshape(-1, channels // self.groups)
        first_rows = torch.arange(batch_size, device=x.device).view(-1, 1, 1, 1) * height
        group_indices = torch.arange(self.groups, device=x.device)

        def gather_values(rows: Tensor, columns: Tensor) -> Tensor:
            indices = ((first_rows + rows) * width + columns) * self.groups + group_indices
            return values.index_select(0, indices.flatten())

        def interpolate(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
            return start + (end - start) * weight.reshape(-1, 1).to(start.dtype)

        upper, lower = (
            interpolate(gather_values(rows, left), gather_values(rows, right), x_weight) for rows in (top, bottom)
        )
        return interpolate(upper, lower, y_weight).view(batch_size, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)


def _find_neighbors(offsets: Tensor, length: int, axis_shape: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the cell indices before and after each point on an axis of `length` cells, and the latter's weight."""
    centers = torch.arange(2 * length, device=offsets.device).float() / 2 - 0.25
    last_index = centers[-1:].floor()
    # A NaN must reach the loss, which reports it, instead of becoming an index that is out of range.
    points = torch.minimum((centers.view(axis_shape) + offsets).clamp(min=0), last_index)
    before = torch.where(points >= 0, points.detach().floor(), 0)
    return before.long(), torch.minimum(before + 1, last_index).long(), points - before
