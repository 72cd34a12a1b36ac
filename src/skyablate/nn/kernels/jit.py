"""Numba decorators that cache machine code on disk and leave `numba.config` unchanged for the host program.

Numba invalidates the cache if a kernel's file changes, but not if an inlined function in another file does. After such
an edit, delete the `kernels` subdirectory of the cache directory.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numba

from skyablate.utils.files import get_cache_directory

# The only fastmath flag is fused multiply-add: NaN must propagate to the loss, and sums must keep their order.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract"}, "error_model": "numpy", "nogil": True}


def compile_inline(function: Callable[..., Any]) -> Any:
    return numba.njit(**_OPTIONS, forceinline=True)(function)


def compile_kernel(function: Callable[..., Any], parallel: bool = False) -> Any:
    """Compile `function` on its first call. The default cache location, beside the source, may be read-only."""
    # Numba reads CACHE_DIR once per function, at decoration.
    with _override_config("CACHE_DIR", numba.config.CACHE_DIR or str(get_cache_directory() / "kernels")):
        return numba.njit(**_OPTIONS, cache=True, parallel=parallel)(function)


def compile_parallel_kernel(function: Callable[..., Any]) -> Any:
    return compile_kernel(function, parallel=True)


@cache
def start_thread_pool() -> None:
    """Start Numba's threads, preferring OpenMP: it reuses torch's threads, whose spin-waits slow any other pool."""
    with _override_config("THREADING_LAYER_PRIORITY", ["omp", "tbb", "workqueue"]):
        numba.get_num_threads()


@contextmanager
def _override_config(name: str, value: object) -> Iterator[None]:
    previous_value = getattr(numba.config, name)
    setattr(numba.config, name, value)
    try:
        yield
    finally:
        setattr(numba.config, name, previous_value)
