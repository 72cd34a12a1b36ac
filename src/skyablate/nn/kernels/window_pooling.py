"""Stride-1 max and average pooling, separated into a horizontal and a vertical pass.

torch reads every cell of each window and saves an 8-byte index per value. Here a thread takes one row of a feature map,
with all its channels, and combines it with shifted copies of itself or with the adjacent rows.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from skyablate.nn.kernels.arrays import is_cpu_training_input, load_float, store_float, sync_thread_count, to_array
from skyablate.nn.kernels.jit import compile_inline, compile_parallel_kernel

MAX_KERNEL_SIZE = 255  # the argmax indices are uint8


class SeparableMaxPool2d(nn.MaxPool2d):
    """Preserves the input shape. `kernel_size` must be odd."""

    def __init__(self, kernel_size: int) -> None:
        super().__init__(kernel_size, stride=1, padding=kernel_size // 2)
        self.radius = kernel_size // 2

    def forward(self, x: Tensor) -> Tensor:
        if is_cpu_training_input(x) and 2 * self.radius + 1 <= MAX_KERNEL_SIZE:
            return _MaxPool1d.apply(_MaxPool1d.apply(x, self.radius, False), self.radius, True)
        return super().forward(x)


class SeparableAvgPool2d(nn.AvgPool2d):
    """Preserves the input shape, and includes the zero padding in the average. `kernel_size` must be odd."""

    def __init__(self, kernel_size: int) -> None:
        super().__init__(kernel_size, stride=1, padding=kernel_size // 2)
        self.radius = kernel_size // 2

    def forward(self, x: Tensor) -> Tensor:
        if is_cpu_training_input(x):
            return _AvgPool1d.apply(_AvgPool1d.apply(x, self.radius, False), self.radius, True)
        return super().forward(x)


class _MaxPool1d(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, radius: int, is_vertical: bool) -> Tensor:
        ctx.arguments = radius, is_vertical
        indices = torch.empty_like(x, dtype=torch.uint8, memory_format=torch.channels_last)
        ctx.save_for_backward(indices)
        return _run_kernel(_compute_maxima, [x, indices], radius, is_vertical)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _run_kernel(_route_gradients, [gradient, *ctx.saved_tensors], *ctx.arguments), None, None


class _AvgPool1d(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, radius: int, is_vertical: bool) -> Tensor:
        ctx.arguments = radius, is_vertical
        return _run_kernel(_compute_means, [x], radius, is_vertical)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # A centered moving average is a symmetric linear operator.
        return _AvgPool1d.apply(gradient, *ctx.arguments), None, None


def _run_kernel(kernel: Any, tensors: list[Tensor], radius: int, is_vertical: bool) -> Tensor:
    """Call `kernel` on `tensors` and a new output as (batch, h, w x channels) arrays, and return the output."""
    sync_thread_count()
    output = torch.empty_like(tensors[0], memory_format=torch.channels_last)
    batch_size, channels, height, width = output.shape
    arrays = [to_array(x).reshape(batch_size, height, width * channels) for x in (*tensors, output)]
    kernel(*arrays, radius, int(is_vertical), 0 if is_vertical else channels)
    return output


@compile_inline
def _get_shifted_row(array: Any, row: int, offset: int, row_step: int, column_step: int) -> tuple[Any, int]:
    """Return the in-bounds values at `offset` steps from the flat `row`, and their start index within that row."""
    _, height, length = array.shape
    y, shift = row % height + offset * row_step, offset * column_step
    count = max(length - abs(shift), 0) if 0 <= y < height else 0
    start = max(shift, 0)
    return array[row // height, min(max(y, 0), height - 1), start : start + count], max(-shift, 0)


@compile_inline
def _write_row(outputs: Any, row: int, values: Any, scale: Any) -> None:
    output_row = outputs[row // outputs.shape[1], row % outputs.shape[1]]
    for i in range(len(values)):
        store_float(output_row, i, values[i] * scale)


@compile_parallel_kernel
def _compute_maxima(inputs: Any, indices: Any, outputs: Any, radius: int, row_step: int, column_step: int) -> None:
    batch_size, height, length = inputs.shape
    for unsigned_row in prange(batch_size * height):
        row = np.int64(unsigned_row)
        row_maxima, row_argmax = np.full(length, -np.inf, np.float32), np.full(length, radius, np.int32)
        for tap in range(2 * radius + 1):
            values, start = _get_shifted_row(inputs, row, tap - radius, row_step, column_step)
            maxima, argmax = row_maxima[start:], row_argmax[start:]
            for i in range(len(values)):
                value, maximum, max_tap = load_float(values, i), maxima[i], argmax[i]
                is_greater = (value > maximum) | (value != value)  # NaN must propagate
                maxima[i], argmax[i] = (value if is_greater else maximum), (np.int32(tap) if is_greater else max_tap)
        _write_row(outputs, row, row_maxima, np.float32(1))
        row_indices = indices[row // height, row % height]
        for i in range(length):
            row_indices[i] = row_argmax[i]


@compile_parallel_kernel
def _route_gradients(gradient: Any, indices: Any, outputs: Any, radius: int, row_step: int, column_step: int) -> None:
    """Write to each cell of `outputs` the sum of `gradient` over the windows whose argmax is that cell."""
    batch_size, height, length = gradient.shape
    for unsigned_row in prange(batch_size * height):
        row, row_sums = np.int64(unsigned_row), np.zeros(length, np.float32)
        for tap in range(2 * radius + 1):
            values, start = _get_shifted_row(gradient, row, radius - tap, row_step, column_step)
            argmax, sums = _get_shifted_row(indices, row, radius - tap, row_step, column_step)[0], row_sums[start:]
            for i in range(len(values)):
                value = load_float(values, i)
                sums[i] += value if argmax[i] == np.uint8(tap) else np.float32(0)
        _write_row(outputs, row, row_sums, np.float32(1))


@compile_parallel_kernel
def _compute_means(inputs: Any, outputs: Any, radius: int, row_step: int, column_step: int) -> None:
    batch_size, height, length = inputs.shape
    for unsigned_row in prange(batch_size * height):
        row, row_sums = np.int64(unsigned_row), np.zeros(length, np.float32)
        for offset in range(-radius, radius + 1):
            values, start = _get_shifted_row(inputs, row, offset, row_step, column_step)
            sums = row_sums[start:]
            for i in range(len(values)):
                sums[i] += load_float(values, i)
        _write_row(outputs, row, row_sums, np.float32(1 / (2 * radius + 1)))
