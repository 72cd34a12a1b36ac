"""A readers-writer lock with which a job pauses the other jobs on its GPU while it measures latency."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer


class GpuLock(Callback):
    """Holds a shared lock on `device` from its construction, and yields it whenever the losses have been read.

    `flock` does not prioritize a waiting writer. A writer therefore holds a second lock, the queue, which readers must
    acquire first. The system releases both locks if the process dies.
    """

    def __init__(self, directory: Path, device: torch.device) -> None:
        self._device_file = (directory / f"gpu-{device.index}.lock").open("a")
        self._queue_file = (directory / f"gpu-{device.index}-queue.lock").open("a")
        self._reacquire_lock(fcntl.LOCK_SH)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        # Reading the losses has synchronized the device, so this job has no kernel in flight.
        if pl_module.losses.new_rows:
            self._reacquire_lock(fcntl.LOCK_SH)

    @contextmanager
    def acquire_exclusive(self) -> Iterator[None]:
        """Wait until every other job on the device has paused. The lock is not reacquired after the block."""
        self._reacquire_lock(fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._device_file, fcntl.LOCK_UN)

    def _reacquire_lock(self, mode: int) -> None:
        fcntl.flock(self._device_file, fcntl.LOCK_UN)
        fcntl.flock(self._queue_file, fcntl.LOCK_EX)
        fcntl.flock(self._device_file, mode)
        fcntl.flock(self._queue_file, fcntl.LOCK_UN)
