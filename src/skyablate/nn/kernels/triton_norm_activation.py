"""Training-mode batch norm and its activation as fused Triton kernels, for channels-last maps on a CUDA device.

The equations are those of `norm_activation`. A map is a matrix of (batch x height x width) rows by channels. Each
direction launches three kernels: partial sums over chunks of rows, their reduction per channel, and an elementwise
pass. No atomic operation is used, so the results are deterministic.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from skyablate.nn.kernels import activations

SILU, MISH = tl.constexpr(activations.SILU), tl.constexpr(activations.MISH)
TILE_ELEMENTS = 2048
MAX_TILE_CHANNELS = 64
MAX_CHUNKS = 512
REDUCTION_CHANNELS = 4


class TritonNormActivation(torch.autograd.Function):
    """`activation(norm(x))` for `x` (batch, channels, height, width). Updates the running statistics of `norm`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any, kind: int, leak: float) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        ctx.tiling = tiling = _Tiling(x)
        y, statistics = torch.empty_like(x), weight.new_empty(2, tiling.channel_count)
        partial_sums = weight.new_empty(tiling.chunk_count, 2, tiling.channel_count)
        _sum_moments[tiling.chunk_grid](x, partial_sums, *tiling.arguments)
        _reduce_moments[tiling.reduction_grid](
            *(x, partial_sums, statistics, norm.running_mean, norm.running_var, norm.num_batches_tracked),
            *(norm.momentum, norm.eps, *tiling.reduction_arguments),
        )
        _normalize_tile[tiling.tile_grid](x, y, statistics, weight, bias, leak, kind, *tiling.arguments)
        ctx.activation = leak, kind
        ctx.save_for_backward(x, statistics, weight, bias)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, statistics, weight, bias = ctx.saved_tensors
        tiling, (_, _, height, width), row_stride = ctx.tiling, x.shape, grad_y.stride(3)
        # The gradient of a concatenation's input is a slice of channels, which the kernels read without a copy.
        is_slice = grad_y.stride() == (height * width * row_stride, 1, width * row_stride, row_stride)
        if not is_slice or len(x) * grad_y.stride(0) >= 2**31:
            grad_y, row_stride = grad_y.contiguous(memory_format=torch.channels_last), tiling.channel_count
        grad_x, grad_weight, grad_bias = torch.empty_like(x), torch.empty_like(weight), torch.empty_like(bias)
        partial_sums = weight.new_empty(tiling.chunk_count, 2, tiling.channel_count)
        inputs = x, grad_y, row_stride, statistics, weight, bias, *ctx.activation
        _sum_gradients[tiling.chunk_grid](partial_sums, *inputs, *tiling.arguments)
        _reduce_gradients[tiling.reduction_grid](partial_sums, grad_weight, grad_bias, *tiling.reduction_arguments)
        _compute_input_gradient[tiling.tile_grid](grad_x, grad_weight, grad_bias, *inputs, *tiling.arguments)
        return grad_x, grad_weight, grad_bias, None, None, None


class _Tiling:
    """The launch grids of the kernels for the map `x`, and the size arguments that they end with."""

    def __init__(self, x: Tensor) -> None:
        self.channel_count, row_count = x.shape[1], x.numel() // x.shape[1]
        tile_channels = min(triton.next_power_of_2(self.channel_count), MAX_TILE_CHANNELS)
        tile_rows = TILE_ELEMENTS // tile_channels
        self.tile_grid = triton.cdiv(row_count, tile_rows), triton.cdiv(self.channel_count, tile_channels)
        self.chunk_count = min(self.tile_grid[0], triton.cdiv(MAX_CHUNKS, self.tile_grid[1]))
        self.chunk_grid = self.chunk_count, self.tile_grid[1]
        self.reduction_grid = (triton.cdiv(self.channel_count, REDUCTION_CHANNELS),)
        self.arguments = row_count, self.channel_count, tile_rows, tile_channels
        self.reduction_arguments = row_count, self.channel_count, self.chunk_count, MAX_CHUNKS, REDUCTION_CHANNELS


@triton.jit
def _index_tile(
    tile: tl.tensor, row_count: tl.tensor, channel_count: tl.tensor, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> tuple:  # fmt: skip
    """Return the row indices (ROWS, 1) and channel indices (1, CHANNELS) of a tile, and which elements exist."""
    rows = tile * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return rows, channels, (rows < row_count) & (channels < channel_count)


@triton.jit
def _load_channels(values: tl.tensor, channels: tl.tensor, channel_count: tl.tensor) -> tl.tensor:
    return tl.load(values + channels, channels < channel_count, 0).to(tl.float32)


@triton.jit
def _store_partial_sums(
    partial_sums: tl.tensor, sums_a: tl.tensor, sums_b: tl.tensor, channels: tl.tensor, channel_count: tl.tensor,
) -> None:  # fmt: skip
    pointers = partial_sums + tl.program_id(0) * 2 * channel_count + channels
    tl.store(pointers, tl.sum(sums_a, 0, keep_dims=True), channels < channel_count)
    tl.store(pointers + channel_count, tl.sum(sums_b, 0, keep_dims=True), channels < channel_count)


@triton.jit
def _reduce_partial_sums(
    partial_sums: tl.tensor, channel_count: tl.tensor, chunk_count: tl.tensor, CHUNKS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tuple:  # fmt: skip
    """Return this program's channel indices, and both of their sums over all chunks."""
    chunks, channels = tl.arange(0, CHUNKS)[:, None], tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    pointers = partial_sums + chunks * 2 * channel_count + channels[None, :]
    mask = (chunks < chunk_count) & (channels[None, :] < channel_count)
    return channels, tl.sum(tl.load(pointers, mask, 0), 0), tl.sum(tl.load(pointers + channel_count, mask, 0), 0)


@triton.jit
def _apply_activation(z: tl.tensor, leak: tl.tensor, KIND: tl.constexpr) -> tuple:
    """Return the activation's value and derivative at `z`."""
    if KIND == SILU:
        gate = tl.sigmoid(z)
        value, slope = z * gate, gate * (1 + z * (1 - gate))
    elif KIND == MISH:
        exponential = tl.exp(tl.minimum(z, 20.0))
        numerator = exponential * (exponential + 2)
        inverse = 1 / (numerator + 2)
        value = z * (numerator * inverse)
        slope = (numerator + 4 * z * (exponential * (exponential + 1) * inverse)) * inverse
    else:
        slope = tl.where(z > 0, 1.0, leak)
        value = z * slope
    return value, slope


@triton.jit
def _load_normalized(
    x: tl.tensor, statistics: tl.tensor, weight: tl.tensor, bias: tl.tensor, rows: tl.tensor, channels: tl.tensor,
    mask: tl.tensor, channel_count: tl.tensor,
) -> tuple:  # fmt: skip
    """Return a tile of `x` after standardization, the same after the affine map, and d(affine)/dx per channel."""
    inverse_std = _load_channels(statistics + channel_count, channels, channel_count)
    values = tl.load(x + rows * channel_count + channels, mask, 0).to(tl.float32)
    normalized = (values - _load_channels(statistics, channels, channel_count)) * inverse_std
    scale = _load_channels(weight, channels, channel_count)
    return normalized, normalized * scale + _load_channels(bias, channels, channel_count), scale * inverse_std


@triton.jit(do_not_specialize=["row_count"])
def _sum_moments(
    x: tl.tensor, partial_sums: tl.tensor, row_count: tl.tensor, channel_count: tl.tensor, ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Sum the offsets from the first row and their squares, which keeps the variance exact for a large mean."""
    _, tile_channels, _ = _index_tile(0, row_count, channel_count, ROWS, CHANNELS)
    origin = _load_channels(x, tile_channels, channel_count)
    offset_sums, square_sums = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(row_count, ROWS), tl.num_programs(0)):
        rows, channels, mask = _index_tile(tile, row_count, channel_count, ROWS, CHANNELS)
        offsets = tl.where(mask, tl.load(x + rows * channel_count + channels, mask, 0).to(tl.float32) - origin, 0)
        offset_sums += offsets
        square_sums += offsets * offsets
    _store_partial_sums(partial_sums, offset_sums, square_sums, tile_channels, channel_count)


@triton.jit(do_not_specialize=["row_count", "chunk_count"])
def _reduce_moments(
    x: tl.tensor, partial_sums: tl.tensor, statistics: tl.tensor, running_mean: tl.tensor, running_var: tl.tensor,
    batch_count: tl.tensor, momentum: tl.tensor, eps: tl.tensor, row_count: tl.tensor, channel_count: tl.tensor,
    chunk_count: tl.tensor, CHUNKS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Store the mean and inverse standard deviation in `statistics`, and update the running statistics."""
    channels, offset_sums, square_sums = _reduce_partial_sums(
        partial_sums, channel_count, chunk_count, CHUNKS, CHANNELS
    )
    mask, offset = channels < channel_count, offset_sums / row_count
    mean = _load_channels(x, channels, channel_count) + offset
    variance = tl.abs(square_sums / row_count - offset * offset)
    tl.store(statistics + channels, mean, mask)
    tl.store(statistics + channel_count + channels, tl.rsqrt(variance + eps), mask)
    previous_mean = _load_channels(running_mean, channels, channel_count)
    previous_var = _load_channels(running_var, channels, channel_count)
    tl.store(running_mean + channels, previous_mean + momentum * (mean - previous_mean), mask)
    unbiased_variance = variance * row_count / (row_count - 1)
    tl.store(running_var + channels, previous_var + momentum * (unbiased_variance - previous_var), mask)
    if tl.program_id(0) == 0:
        tl.store(batch_count, tl.load(batch_count) + 1)


@triton.jit(do_not_specialize=["row_count"])
def _normalize_tile(
    x: tl.tensor, y: tl.tensor, statistics: tl.tensor, weight: tl.tensor, bias: tl.tensor, leak: tl.tensor,
    KIND: tl.constexpr, row_count: tl.tensor, channel_count: tl.tensor, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    rows, channels, mask = _index_tile(tl.program_id(0), row_count, channel_count, ROWS, CHANNELS)
    _, z, _ = _load_normalized(x, statistics, weight, bias, rows, channels, mask, channel_count)
    value, _ = _apply_activation(z, leak, KIND)
    tl.store(y + rows * channel_count + channels, value, mask)


@triton.jit(do_not_specialize=["row_count"])
def _sum_gradients(
    partial_sums: tl.tensor, x: tl.tensor, grad_y: tl.tensor, grad_row_stride: tl.tensor, statistics: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, leak: tl.tensor, KIND: tl.constexpr, row_count: tl.tensor,
    channel_count: tl.tensor, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Sum the gradient of the norm's output, and its product with the standardized input."""
    bias_sums, weight_sums = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(row_count, ROWS), tl.num_programs(0)):
        rows, channels, mask = _index_tile(tile, row_count, channel_count, ROWS, CHANNELS)
        normalized, z, _gain = _load_normalized(x, statistics, weight, bias, rows, channels, mask, channel_count)
        _value, slope = _apply_activation(z, leak, KIND)
        grad_z = tl.load(grad_y + rows * grad_row_stride + channels, mask, 0).to(tl.float32) * slope
        bias_sums += grad_z
        weight_sums += grad_z * normalized
    _, tile_channels, _ = _index_tile(0, row_count, channel_count, ROWS, CHANNELS)
    _store_partial_sums(partial_sums, bias_sums, weight_sums, tile_channels, channel_count)


@triton.jit(do_not_specialize=["row_count", "chunk_count"])
def _reduce_gradients(
    partial_sums: tl.tensor, grad_weight: tl.tensor, grad_bias: tl.tensor, row_count: tl.tensor,
    channel_count: tl.tensor, chunk_count: tl.tensor, CHUNKS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    channels, bias_sums, weight_sums = _reduce_partial_sums(partial_sums, channel_count, chunk_count, CHUNKS, CHANNELS)
    tl.store(grad_bias + channels, bias_sums, channels < channel_count)
    tl.store(grad_weight + channels, weight_sums, channels < channel_count)


@triton.jit(do_not_specialize=["row_count"])
def _compute_input_gradient(
    grad_x: tl.tensor, grad_weight: tl.tensor, grad_bias: tl.tensor, x: tl.tensor, grad_y: tl.tensor,
    grad_row_stride: tl.tensor, statistics: tl.tensor, weight: tl.tensor, bias: tl.tensor, leak: tl.tensor,
    KIND: tl.constexpr, row_count: tl.tensor, channel_count: tl.tensor, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    rows, channels, mask = _index_tile(tl.program_id(0), row_count, channel_count, ROWS, CHANNELS)
    normalized, z, gain = _load_normalized(x, statistics, weight, bias, rows, channels, mask, channel_count)
    _, slope = _apply_activation(z, leak, KIND)
    grad_z = tl.load(grad_y + rows * grad_row_stride + channels, mask, 0).to(tl.float32) * slope
    mean_grad = _load_channels(grad_bias, channels, channel_count) / row_count
    mean_moment = _load_channels(grad_weight, channels, channel_count) / row_count
    tl.store(grad_x + rows * channel_count + channels, gain * (grad_z - mean_grad - normalized * mean_moment), mask)
