"""Zero-copy access to torch tensors from Numba kernels. NumPy has no bfloat16, so those arrays have dtype uint16."""

from typing import Any

import numba
import numpy as np
import torch
from numba.extending import overload
from numpy import float32, uint16, uint32
from torch import Tensor

from skyablate.nn.kernels.jit import start_thread_pool


def is_cpu_training_input(x: Tensor) -> bool:
    """Return whether the Numba kernels apply to `x`: a 4-D CPU tensor that requires a gradient, in eager mode."""
    is_eager_training = x.requires_grad and not torch.compiler.is_compiling()
    return is_eager_training and x.is_cpu and x.ndim == 4 and x.dtype in (torch.bfloat16, torch.float32)


def to_array(x: Tensor) -> np.ndarray:
    """Return `x` (batch, channels, h, w) as a (batch, h, w, channels) array, a view if `x` is channels-last."""
    x = x.detach().permute(0, 2, 3, 1).contiguous()
    return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy()


def sync_thread_count() -> None:
    """Set Numba's thread count to torch's. Call this before every parallel kernel."""
    thread_count = torch.get_num_threads()
    start_thread_pool()
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
    # Starting Numba's threads resets the thread count of the OpenMP runtime that both libraries use.
    if torch.get_num_threads() != thread_count:
        torch.set_num_threads(thread_count)


def load_float(array: Any, index: Any) -> Any:
    """Return `array[index]` as float32, from a float32 or bfloat16 array. Callable only inside a kernel."""


def store_float(array: Any, index: Any, value: Any) -> None:
    """Set `array[index]` to `value`, rounded to the nearest representable number. Callable only inside a kernel."""


@overload(load_float, jit_options={"forceinline": True})
def _select_load(array: Any, index: Any) -> Any:
    def load_bfloat16(array: Any, index: Any) -> Any:
        return uint32(uint32(array[index]) << 16).view(float32)

    def load_float32(array: Any, index: Any) -> Any:
        return array[index]

    return load_bfloat16 if array.dtype == numba.types.uint16 else load_float32


@overload(store_float, jit_options={"forceinline": True})
def _select_store(array: Any, index: Any, value: Any) -> Any:
    def store_bfloat16(array: Any, index: Any, value: Any) -> None:
        bits = float32(value).view(uint32)
        array[index] = uint16(uint32(bits + uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16)

    def store_float32(array: Any, index: Any, value: Any) -> None:
        array[index] = value

    return store_bfloat16 if array.dtype == numba.types.uint16 else store_float32
