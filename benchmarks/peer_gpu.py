"""Run by `check_gpu.py` in the peers' environment: one measurement of one peer, described by a JSON argument.

The tasks `steady_state` and `validation` warm up, create the file `ready`, and wait for a line on standard input before
they time anything. Every task writes `result.json`.
"""

import fcntl
import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import peer_setup  # noqa: F401
import torch
from peer_training import PeerTraining

UNLIMITED_EPOCHS = 10_000
IMAGES_PER_UPDATE = 64
MIN_WARM_UP_STEPS = 16

task = SimpleNamespace(**json.loads(sys.argv.pop()))
epochs = UNLIMITED_EPOCHS if task.kind == "steady_state" else task.epochs
training = PeerTraining(task.peer, task.resolution, task.batch_size, epochs, task.device)


def read_clock() -> float:
    if training.uses_gpu:
        torch.cuda.synchronize()
    return time.perf_counter()


def write_result(**figures: Any) -> None:
    loader = training.loader
    figures |= {"version": training.version, "worker_count": loader.num_workers, "image_count": len(loader.dataset)}
    figures["has_ram_cache"] = loader.dataset.ims[0] is not None  # the peers go without if memory is short
    Path("result.tmp").write_text(json.dumps(figures))
    Path("result.tmp").replace("result.json")


def wait_for_parent() -> None:
    """Block until the parent process writes a line. Exit if it has closed standard input."""
    if not sys.stdin.readline():
        os._exit(1)


class SteadyStateTimer:
    """Warms up, waits for the parent process, and then times at least `task.timed_seconds` of training steps."""

    def __init__(self) -> None:
        self.step_count = 0
        self.lock_descriptor: int | None = None
        self.first_timed_step: int | None = None
        self.start_time = 0.0

    def on_train_batch_start(self) -> None:
        if self.step_count == 0 and task.lock_path:
            # Limits the GPU memory of the peers that warm up at the same time.
            self.lock_descriptor = os.open(task.lock_path, os.O_CREAT | os.O_RDWR)
            fcntl.flock(self.lock_descriptor, fcntl.LOCK_EX)

    def on_train_batch_end(self) -> None:
        self.step_count += 1
        # Workers deliver their batches in bursts, and gradients are accumulated: time whole cycles of both.
        cycle_steps = max(training.loader.num_workers, IMAGES_PER_UPDATE // task.batch_size, 1)
        if self.first_timed_step is None:
            if self.step_count >= self._get_warm_up_steps():
                self._pause()
                self.first_timed_step = self.step_count + cycle_steps
        elif self.step_count == self.first_timed_step:
            self.start_time = read_clock()
        else:
            timed_steps = self.step_count - self.first_timed_step
            # Not `read_clock`, whose synchronization would stall the peer.
            if timed_steps % cycle_steps == 0 and time.perf_counter() - self.start_time >= task.timed_seconds:
                self._finish(timed_steps, read_clock() - self.start_time)

    def _get_warm_up_steps(self) -> int:
        if training.is_yolov5 and task.batch_size < IMAGES_PER_UPDATE:
            # During its learning rate warm-up the peer accumulates fewer batches per update, and so is slower.
            return max(3 * len(training.loader), 100) + 1
        return MIN_WARM_UP_STEPS

    def _pause(self) -> None:
        torch.cuda.empty_cache()
        if self.lock_descriptor is not None:
            fcntl.flock(self.lock_descriptor, fcntl.LOCK_UN)
        Path("ready").touch()
        wait_for_parent()
        if training.uses_gpu:
            torch.cuda.reset_peak_memory_stats()
        # Discard the batches prefetched during the pause, which would hide a loader that is too slow.
        loader = training.loader
        for _ in range(loader.num_workers * (loader.prefetch_factor or 0)):
            next(loader.iterator)

    def _finish(self, timed_steps: int, seconds: float) -> None:
        write_result(
            images_per_s=timed_steps * task.batch_size / seconds,
            timed_steps=timed_steps,
            peak_gpu_memory_mb=torch.cuda.max_memory_reserved() / 1e6 if training.uses_gpu else None,
        )
        wait_for_parent()


class ValidationTimer:
    """Times the validation after epoch `task.timed_epoch`. The validations before it are the warm-up."""

    def __init__(self) -> None:
        self.epoch_count = 0
        self.start_time = 0.0

    def on_train_epoch_end(self) -> None:
        self.epoch_count += 1
        if self.epoch_count == task.timed_epoch:
            Path("ready").touch()
            wait_for_parent()
            self.start_time = read_clock()

    def on_fit_epoch_end(self) -> None:
        if self.epoch_count == task.timed_epoch:
            write_result(val_seconds=read_clock() - self.start_time, map50=training.map50)
            wait_for_parent()


def main() -> None:
    if training.uses_gpu:
        torch.cuda.init()  # before the peer overwrites CUDA_VISIBLE_DEVICES
    validates_every_epoch = task.kind == "validation"
    if training.is_yolov5:
        options = {"noval": not validates_every_epoch, "nosave": True, "patience": UNLIMITED_EPOCHS}
    else:
        # SGD, as on the other two sides. By default the optimizer depends on the length of the run.
        options = {"val": validates_every_epoch, "save": False, "patience": UNLIMITED_EPOCHS, "optimizer": "SGD"}
        options |= {"compile": task.compile} | ({"warmup_epochs": 0} if task.kind == "steady_state" else {})
    timer = {"steady_state": SteadyStateTimer(), "validation": ValidationTimer(), "command": None}[task.kind]
    hooks = {name: getattr(timer, name) for name in dir(timer) if name.startswith("on_")}
    training.train(hooks, workers=task.worker_count, **options)
    write_result()


if __name__ == "__main__":
    main()
