"""Batch norm (Ioffe and Szegedy, 2015, algorithm 1 and section 3) fused with an activation.

torch makes seven passes over a feature map for the two layers and saves it twice. This makes four and saves it once.

A channels-last tensor is processed in rows of whole cells, so that the inner loops are long even with few channels.
Per-channel values are tiled to the row length. Each thread processes blocks of rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from skyablate.nn.kernels.activations import evaluate_activation, get_activation_spec
from skyablate.nn.kernels.arrays import is_cpu_training_input, load_float, store_float, sync_thread_count, to_array
from skyablate.nn.kernels.jit import compile_inline, compile_parallel_kernel

ROW_LENGTH = 512
ROWS_PER_BLOCK = 64
# The Triton kernels index with 32 bits.
MAX_CUDA_ELEMENTS = 2**31 - 2**20

_cuda_function: Any = None


def apply_norm_activation(x: Tensor, norm: nn.Module, activation: nn.Module) -> Tensor:
    """Return `activation(norm(x))`, computed by a fused kernel if one applies."""
    y = try_fused_kernel(x, norm, activation) if type(norm) is nn.BatchNorm2d else None
    return activation(norm(x)) if y is None else y


def try_fused_kernel(x: Tensor, norm: nn.BatchNorm2d, activation: nn.Module) -> Tensor | None:
    """Return `activation(norm(x))`, or None if no kernel applies, as in eval mode or outside `enable_cuda_kernels`."""
    is_supported = norm.training and norm.affine and norm.track_running_stats and norm.momentum
    if not (is_supported and x.numel() > x.shape[1] and (activation_spec := get_activation_spec(activation))):
        return None
    if is_cpu_training_input(x):
        return _NormActivation.apply(x, norm.weight, norm.bias, norm, *activation_spec)
    if _cuda_function and x.is_cuda and x.numel() <= MAX_CUDA_ELEMENTS and not torch.compiler.is_compiling():
        return _cuda_function.apply(x, norm.weight, norm.bias, norm, *activation_spec)
    return None


@contextmanager
def enable_cuda_kernels(enabled: bool = True) -> Iterator[None]:
    """Use the Triton kernels for CUDA tensors within the block. Only a CUDA graph hides their launch overhead."""
    global _cuda_function
    previous_function, _cuda_function = _cuda_function, None
    if enabled:
        from skyablate.nn.kernels.triton_norm_activation import TritonNormActivation

        _cuda_function = TritonNormActivation
    try:
        yield
    finally:
        _cuda_function = previous_function


class _NormActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any, code: int, slope: float) -> Tensor:
        sync_thread_count()
        x = x.contiguous(memory_format=torch.channels_last)
        y, inputs, channels = torch.empty_like(x), _to_flat_array(x), x.shape[1]
        count = len(inputs) // channels
        # Subtracting the first cell prevents catastrophic cancellation in the variance if the mean is far from 0.
        origin = x[0, :, 0, 0].float().numpy()
        offset, mean_square = _reduce_block_sums(_sum_moments(inputs, _tile_to_rows(origin)[0]), channels) / count
        mean, variance = origin + offset, (mean_square - offset**2).clip(min=0)
        for buffer, batch_value in ((norm.running_mean, mean), (norm.running_var, variance * count / (count - 1))):
            buffer.numpy()[:] += norm.momentum * (batch_value - buffer.numpy())
        norm.num_batches_tracked += 1

        ctx.mean, ctx.inverse_std = mean, (variance + norm.eps) ** -0.5
        ctx.scale = weight.detach().numpy() * ctx.inverse_std
        ctx.arguments = (*_tile_to_rows(mean, ctx.scale, bias.detach().numpy()), np.float32(slope))
        forward_kernel, ctx.backward_kernel = _build_kernels(code)
        forward_kernel(inputs, _to_flat_array(y), *ctx.arguments)
        ctx.save_for_backward(x)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        grad_x, inputs, channels = torch.empty_like(x), _to_flat_array(x), x.shape[1]
        count = len(inputs) // channels
        sums = ctx.backward_kernel(inputs, _to_flat_array(grad_y), _to_flat_array(grad_x), *ctx.arguments)
        grad_bias, moment = _reduce_block_sums(sums, channels)
        grad_weight = moment * ctx.inverse_std
        slope, offset = ctx.scale * grad_weight * ctx.inverse_std / count, ctx.scale * grad_bias / count
        _backpropagate_norm(inputs, _to_flat_array(grad_x), *_tile_to_rows(ctx.mean, ctx.scale, slope, offset))
        return grad_x, torch.from_numpy(grad_weight).float(), torch.from_numpy(grad_bias).float(), None, None, None


def _to_flat_array(x: Tensor) -> np.ndarray:
    return to_array(x).reshape(-1)


def _tile_to_rows(*channel_values: np.ndarray) -> np.ndarray:
    return np.tile(np.array(channel_values, np.float32), max(ROW_LENGTH // len(channel_values[0]), 1))


def _reduce_block_sums(sums: np.ndarray, channels: int) -> np.ndarray:
    """Reduce `sums` (blocks, 2, row length) to (2, channels)."""
    return sums.sum(axis=0).reshape(2, -1, channels).sum(axis=1, dtype=np.float64)


@compile_inline
def _count_blocks(array: Any, row_length: int) -> int:
    return -(-len(array) // (ROWS_PER_BLOCK * row_length))


@compile_inline
def _get_row(array: Any, block: int, row: int, row_length: int) -> Any:
    """Return a view of one row of the flat `array`. Rows of the last block may be short or empty."""
    start = (block * ROWS_PER_BLOCK + row) * row_length
    return array[start : start + row_length]


@compile_parallel_kernel
def _sum_moments(inputs: Any, origin: Any) -> Any:
    """Return the sums of `inputs - origin` and of its square, as (blocks, 2, row length)."""
    length = len(origin)
    sums = np.empty((_count_blocks(inputs, length), 2, length), np.float32)
    for block in prange(len(sums)):
        value_sums, square_sums = sums[block, 0], sums[block, 1]
        value_sums[:] = square_sums[:] = 0
        for row in range(ROWS_PER_BLOCK):
            x = _get_row(inputs, block, row, length)
            for i in range(len(x)):
                centered = load_float(x, i) - origin[i]
                value_sums[i] += centered
                square_sums[i] += centered * centered
    return sums


@cache
def _build_kernels(code: int) -> tuple[Any, Any]:
    """Return the forward and backward kernels for one activation `code`, so that their loops have no branch."""

    @compile_parallel_kernel
    def compute_outputs(inputs: Any, outputs: Any, mean: Any, scale: Any, bias: Any, slope: Any) -> None:
        length = len(mean)
        for block in prange(_count_blocks(inputs, length)):
            for row in range(ROWS_PER_BLOCK):
                x, y = _get_row(inputs, block, row, length), _get_row(outputs, block, row, length)
                for i in range(len(x)):
                    z = (load_float(x, i) - mean[i]) * scale[i] + bias[i]
                    store_float(y, i, evaluate_activation(z, code, slope)[0])

    @compile_parallel_kernel
    def compute_gradients(inputs: Any, grad_y: Any, grad_z: Any, mean: Any, scale: Any, bias: Any, slope: Any) -> Any:
        """Write the gradient of the norm's output z to `grad_z`; return the block sums of dz and dz x (x - mean)."""
        length = len(mean)
        sums = np.empty((_count_blocks(inputs, length), 2, length), np.float32)
        for block in prange(len(sums)):
            grad_sums, product_sums = sums[block, 0], sums[block, 1]
            grad_sums[:] = product_sums[:] = 0
            for row in range(ROWS_PER_BLOCK):
                x = _get_row(inputs, block, row, length)
                dy, dz = _get_row(grad_y, block, row, length), _get_row(grad_z, block, row, length)
                for i in range(len(x)):
                    centered = load_float(x, i) - mean[i]
                    gradient = load_float(dy, i) * evaluate_activation(centered * scale[i] + bias[i], code, slope)[1]
                    store_float(dz, i, gradient)
                    grad_sums[i] += gradient
                    product_sums[i] += gradient * centered
        return sums

    return compute_outputs, compute_gradients


@compile_parallel_kernel
def _backpropagate_norm(inputs: Any, gradient: Any, mean: Any, scale: Any, slope: Any, offset: Any) -> None:
    """Convert the `gradient` of the norm's output to the gradient of its input, in place."""
    length = len(mean)
    for block in prange(_count_blocks(inputs, length)):
        for row in range(ROWS_PER_BLOCK):
            x, dx = _get_row(inputs, block, row, length), _get_row(gradient, block, row, length)
            for i in range(len(x)):
                store_float(dx, i, load_float(dx, i) * scale[i] - (load_float(x, i) - mean[i]) * slope[i] - offset[i])
