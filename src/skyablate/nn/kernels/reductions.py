"""Autograd functions that reduce or broadcast (batch, h, w, channels) tensors over their axes.

torch sums bfloat16 over the outer axes at a tenth of the memory bandwidth. The gradient of a broadcast is such a sum.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.autograd.function import once_differentiable

from skyablate.nn.kernels.arrays import load_float, sync_thread_count, to_array
from skyablate.nn.kernels.jit import compile_parallel_kernel


class ReduceMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        sums = _sum_axes(x, axes)
        ctx.shape, ctx.scale = x.shape, sums.numel() / x.numel()
        return (sums * ctx.scale).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return (gradient * ctx.scale).expand(ctx.shape), None


class ReduceMax(torch.autograd.Function):
    """Replaces `amax`, whose backward pass casts a boolean mask one element at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        maxima, ctx.axes = x.amax(axes, keepdim=True), axes
        ctx.save_for_backward(x, maxima)
        return maxima

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        x, maxima = ctx.saved_tensors
        is_maximum = torch.eq(x, maxima, out=torch.empty_like(x))
        return is_maximum.mul_((gradient / _sum_axes(is_maximum, ctx.axes)).to(x.dtype)), None


class Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: torch.Size) -> Tensor:
        ctx.axes = tuple(axis for axis in range(4) if x.shape[axis] != shape[axis])
        return x.expand(shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum_axes(gradient, ctx.axes).to(gradient.dtype), None


def _sum_axes(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Sum `x` over `axes`, with keepdim. The kernel reduces a leading spatial axis, and torch the small remainder."""
    if axes and (axis := axes[0]) in (1, 2):
        sync_thread_count()
        sums = torch.zeros(*x.shape[:axis], 1, *x.shape[axis + 1 :])
        inputs = to_array(x.permute(0, 3, 1, 2)).reshape(x.shape[:axis].numel(), x.shape[axis], -1)
        _accumulate_rows(inputs, sums.view(len(inputs), -1).numpy())
        x, axes = sums, axes[1:]
    return x.sum(axes, keepdim=True) if axes else x


@compile_parallel_kernel
def _accumulate_rows(inputs: np.ndarray, sums: np.ndarray) -> None:
    """Add the rows of `inputs` (groups, rows, length) to `sums` (groups, length), in place."""
    for group in prange(len(inputs)):
        group_sums = sums[group]
        for row_index in range(inputs.shape[1]):
            row = inputs[group, row_index]
            for i in range(len(row)):
                group_sums[i] += load_float(row, i)
