"""Concatenation, reduction and broadcasting whose gradients are contiguous and channels-last.

torch's operators return gradients that are strided slices or channels-first, for which the CPU kernels fall back to
scalar loops that are several times slower.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from skyablate.nn.kernels.arrays import is_cpu_training_input
from skyablate.nn.kernels.reductions import Broadcast, ReduceMax, ReduceMean

ROWS, COLUMNS, CHANNELS = 1, 2, 3


def concatenate(feature_maps: Sequence[Tensor]) -> Tensor:
    """Concatenate (batch, channels, h, w) tensors along the channel axis."""
    for x in feature_maps:
        if x.requires_grad and x.is_cpu:
            x.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
    return torch.cat(list(feature_maps), dim=1)


def split_halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """Split the channels of `x` (batch, channels, h, w). Only the second half, which further layers read, is copied."""
    first, second = x.split(x.shape[1] // 2, dim=1)
    return first, second.contiguous(memory_format=torch.channels_last)


def reduce_mean(x: Tensor, *axes: int) -> Tensor:
    """Return the mean of `x` (batch, channels, h, w) over `axes` (ROWS, COLUMNS or CHANNELS), with keepdim."""
    x = x.permute(0, 2, 3, 1)
    return (ReduceMean.apply(x, axes) if is_cpu_training_input(x) else x.mean(axes, keepdim=True)).permute(0, 3, 1, 2)


def reduce_max(x: Tensor, *axes: int) -> Tensor:
    """Return the maximum of `x` (batch, channels, h, w) over `axes` (ROWS, COLUMNS or CHANNELS), with keepdim."""
    x = x.permute(0, 2, 3, 1)
    return (ReduceMax.apply(x, axes) if is_cpu_training_input(x) else x.amax(axes, keepdim=True)).permute(0, 3, 1, 2)


def broadcast_channels_last(x: Tensor, reference: Tensor) -> Tensor:
    """Prepare `x` for broadcasting against `reference` (batch, channels, h, w). Only the backward speed changes."""
    if not is_cpu_training_input(x):
        return x
    return Broadcast.apply(x.permute(0, 2, 3, 1), reference.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)
