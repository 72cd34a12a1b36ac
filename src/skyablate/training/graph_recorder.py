"""Capturing a function as a CUDA graph, and recovering from a capture that fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor


class GraphRecorder:
    """Captures functions as CUDA graphs that share one memory pool. On a CPU, a replay calls the function again."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pool: Any = None

    @contextmanager
    def use_capture_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize()

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return a function that replays `function`. Its result is valid until the next replay of any graph."""
        if self._stream is None:
            return function
        torch.cuda.empty_cache()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        with self.use_capture_stream():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                output = function()
            except Exception:
                self._abort_capture(graph)
                raise
            graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    def release_memory(self) -> None:
        """Return the pool to the driver. The caller must have dropped all graphs."""
        if self._stream:
            self._pool = None
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def _abort_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # CUDA has invalidated the capture, and torch has left its allocator and generator in capture mode.
            # A successful capture resets the generator.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.device.index, self._pool)
            empty_graph = torch.cuda.CUDAGraph()
            empty_graph.capture_begin()
            torch.zeros(1, device=self.device)
            empty_graph.capture_end()
