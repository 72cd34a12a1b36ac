"""The position of a run within its schedule, measured in steps or, with `minutes`, in training time."""

import math
import time
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from skyablate.config.schema import Settings

# With `minutes`, the warm-up ends after at most this fraction of the time, however few steps fit into it.
MAX_TIMED_WARMUP_FRACTION = 0.1


class StepProgress(Callback):
    """Counts batches. `step` is the number of completed batches since the start of the run."""

    def __init__(self, epochs: int, steps_per_epoch: int) -> None:
        self.epochs, self.steps_per_epoch = epochs, steps_per_epoch
        self.step = 0
        self.is_epoch_complete = False

    @property
    def fraction(self) -> float:
        """The completed fraction of the run."""
        return self.step / (self.epochs * self.steps_per_epoch)

    def get_epoch(self, *, fractional: bool) -> float:
        """Return the number of completed epochs, including the current one's fraction if `fractional` is true."""
        return self.step / self.steps_per_epoch if fractional else self.step // self.steps_per_epoch

    def get_warmup_step(self, warmup_steps: int) -> float:
        """Return the position within a warm-up of `warmup_steps` steps."""
        return self.step

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step, self.is_epoch_complete = trainer.current_epoch * self.steps_per_epoch, False

    def advance(self, trainer: Trainer, setup_seconds: float = 0) -> None:
        """Count one batch, of whose duration `setup_seconds` were spent on compilation and graph capture."""
        self.step += 1
        self.is_epoch_complete = trainer.is_last_batch


class TimeBudgetCallback(StepProgress):
    """Divides `total_seconds` into `epochs` equal parts, by the clock of rank 0.

    Validation, checkpointing, compilation and interruptions do not count as training time.
    """

    def __init__(self, epochs: int, steps_per_epoch: int, total_seconds: float) -> None:
        super().__init__(epochs, steps_per_epoch)
        self.total_seconds, self.elapsed_seconds, self._step_seconds = total_seconds, 0.0, 0.0

    @property
    def fraction(self) -> float:
        return min(self.elapsed_seconds / self.total_seconds, 1)

    def get_epoch(self, *, fractional: bool) -> float:
        return self.fraction * self.epochs

    def get_warmup_step(self, warmup_steps: int) -> float:
        return max(self.step, self.fraction / MAX_TIMED_WARMUP_FRACTION * warmup_steps)

    def state_dict(self) -> dict[str, Any]:
        return {"spent": self.elapsed_seconds, "steps": self.step, "step_seconds": self._step_seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.elapsed_seconds, self.step = state_dict["spent"], state_dict["steps"]
        self._step_seconds = state_dict["step_seconds"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_if_exhausted(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.is_epoch_complete, self._step_start_time = False, time.perf_counter()

    def advance(self, trainer: Trainer, setup_seconds: float = 0) -> None:
        start_time, self._step_start_time = self._step_start_time, time.perf_counter()
        self._step_seconds = trainer.strategy.broadcast(self._step_start_time - start_time - setup_seconds)
        self.elapsed_seconds += self._step_seconds
        self.step += 1
        self.is_epoch_complete = trainer.is_last_batch or self._would_exceed((trainer.current_epoch + 1) / self.epochs)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A step that is longer than an epoch's part of the time leaves fewer epochs.
        self._stop_if_exhausted(trainer)

    def _stop_if_exhausted(self, trainer: Trainer) -> None:
        trainer.should_stop = trainer.should_stop or self._would_exceed(1)

    def _would_exceed(self, fraction: float) -> bool:
        """Return whether one more step would end after `fraction` of the total time."""
        return self.elapsed_seconds + self._step_seconds > fraction * self.total_seconds


def compute_epoch_length(settings: Settings, sample_count: int) -> int:
    """Return the number of samples in an epoch over all ranks, for a dataset of `sample_count` samples."""
    return settings.steps_per_epoch * settings.batch_size if settings.steps_per_epoch else sample_count


def build_progress(settings: Settings, epoch_length: int) -> StepProgress:
    steps_per_epoch = math.ceil(epoch_length / settings.batch_size)
    if settings.minutes:
        return TimeBudgetCallback(settings.epochs, steps_per_epoch, 60 * settings.minutes)
    return StepProgress(settings.epochs, steps_per_epoch)
