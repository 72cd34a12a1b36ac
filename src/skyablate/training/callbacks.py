"""The callbacks that every run has. Each expects a `DetectorModule`."""

import csv
import json
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from skyablate.errors import SkyablateError
from skyablate.training.distributed import broadcast_buffers
from skyablate.training.step import sum_losses
from skyablate.utils.files import atomic_write
from skyablate.utils.progress import TRAINING_STAGE, Reporter

HistoryRow = dict[str, float]

HISTORY_SCORES = ("map50", "map50_95", "precision", "recall", "false_detection_rate", "miss_rate")

logger = logging.getLogger(__name__)


class EmaCallback(Callback):
    """Updates the module's `averaged_detector` after every optimizer step, with YOLOv5's ramp of the decay.

    Lightning's own EMA has no ramp, so a short run would score nearly its initial weights.
    """

    def __init__(self, decay: float, ramp_updates: float) -> None:
        self.decay, self.ramp_updates = decay, ramp_updates

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._update_count = trainer.global_step
        self._averages = _list_float_state(pl_module.averaged_detector)
        self._sources = _list_float_state(pl_module.detector)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if trainer.global_step != self._update_count:
            self._update_count = trainer.global_step
            decay = self.decay * (1 - math.exp(-self._update_count / self.ramp_updates))
            torch._foreach_lerp_(self._averages, self._sources, 1 - decay)


class FreezeBatchNormCallback(Callback):
    """Puts the batch norms into eval mode for the last `fraction` of the run (Wu and Johnson, 2021).

    On crops, deep layers learn to respond strongly to an undivided sample. Batch statistics cancel that response and
    running statistics do not, so the weights must adapt to the running statistics that validation uses.
    """

    def __init__(self, fraction: float) -> None:
        self.fraction, self._is_frozen = fraction, False

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if not self._is_frozen and pl_module.progress.fraction >= 1 - self.fraction:
            self._is_frozen = True
            for submodule in pl_module.detector.modules():
                if isinstance(submodule, _BatchNorm):
                    submodule.training = False
            # The running statistics now affect the gradients, so all ranks need the same ones.
            broadcast_buffers(pl_module.detector)
            pl_module.fast_step.invalidate_if_model_changed()


class NanCheckCallback(Callback):
    """Fails the run if a loss term or the averaged weights are not finite. Lightning would finish it normally."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        rows = pl_module.losses.new_rows
        for step, row in enumerate(rows, start=pl_module.progress.step - len(rows) + 1):
            for name, value in row.items():
                if not math.isfinite(value):
                    raise SkyablateError(
                        f"the {name} loss became {value} at step {step} (epoch {trainer.current_epoch + 1}). "
                        "A lower optimizer.lr or precision=float32 may help."
                    )
        if pl_module.progress.is_epoch_complete:
            norm = torch.nn.utils.get_total_norm(_list_float_state(pl_module.averaged_detector), norm_type=1)
            if not norm.isfinite():
                raise SkyablateError(
                    f"the weights stopped being finite at the end of epoch {trainer.current_epoch + 1}."
                )


class ValidationScheduleCallback(Callback):
    """Validates after `validation_count` evenly spaced epochs, the last of which is the final epoch.

    Lightning's own interval must divide the number of epochs, and cannot follow an epoch that `minutes` ends. The
    Trainer is built with an interval above `epochs`, which this callback replaces at the last batch of a due epoch.
    """

    def __init__(self, epochs: int, validation_count: int) -> None:
        self.disabled_interval = epochs + 1
        self._due_epochs = {round(epochs * index / validation_count) for index in range(1, validation_count + 1)}

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        is_due = trainer.current_epoch + 1 in self._due_epochs or trainer.fast_dev_run  # type: ignore[attr-defined]
        if is_due and pl_module.progress.is_epoch_complete:
            trainer.check_val_every_n_epoch, trainer.val_check_batch = 1, batch_idx + 1

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        trainer.check_val_every_n_epoch = self.disabled_interval


class ProgressCallback(Callback):
    """Sends the completed fraction of the run and the epoch's mean loss to `reporter`."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter, self._has_stepped = reporter, False

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            logger.info("First step finished at %.3f", time.time())
        if pl_module.losses.new_rows:
            progress, loss = pl_module.progress, sum(pl_module.losses.compute_means().values())
            note = f"epoch {trainer.current_epoch + 1}/{progress.epochs}, loss {loss:.3f}"
            self.reporter.report_progress(TRAINING_STAGE, round(progress.fraction * 100_000), 100_000, note)


class MetricsHistoryCallback(Callback):
    """Records one row of losses, times and scores per epoch, and passes all rows so far to `publish`.

    The rows are part of the checkpoint, so a resumed run has its whole history.
    """

    def __init__(self, reporter: Reporter, publish: Callable[[list[HistoryRow]], None]) -> None:
        self.reporter, self.publish = reporter, publish
        self.rows: list[HistoryRow] = []

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = state_dict["rows"]
        self.reporter.report_message(f"Resuming after epoch {len(self.rows)}.")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._data_wait_seconds = 0.0
        self._batch_end_event: torch.cuda.Event | None = None
        self._epoch_start_time = self._batch_end_time = time.perf_counter()

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        # While a GPU still works on the previous batch, the host's wait delays nothing.
        if self._batch_end_event is None or self._batch_end_event.query():
            self._data_wait_seconds += time.perf_counter() - self._batch_end_time

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        self._batch_end_time = time.perf_counter()
        if pl_module.device.type == "cuda":
            self._batch_end_event = torch.cuda.current_stream().record_event()
        if pl_module.progress.is_epoch_complete:
            # Validation precedes `on_train_epoch_end`, and a callback may monitor these means when it ends.
            trainer.callback_metrics.update(_prefix_epoch_loss_keys(self._reduce_losses(trainer, pl_module)))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        losses = self._reduce_losses(trainer, pl_module)
        row = {
            "epoch": trainer.current_epoch + 1,
            **{name: value.item() for name, value in losses.items()},
            "lr": trainer.optimizers[0].param_groups[0]["lr"],
            "seconds": self._batch_end_time - self._epoch_start_time,
            "data_wait_seconds": self._data_wait_seconds,
        }
        pl_module.log_dict({**_prefix_epoch_loss_keys(losses), "lr": row["lr"], "epoch": float(row["epoch"])})
        self.rows.append(row)
        self.add_validation(pl_module)
        logger.info(", ".join(f"{key} {value:.4g}" for key, value in row.items()))

    def add_validation(self, pl_module: Any) -> None:
        """Add the results of the module's latest validation, if it is current, to the last row, and publish."""
        if validation := pl_module.validation:
            scores = validation.evaluation.scores
            self.rows[-1] |= {name: scores[name] for name in HISTORY_SCORES if scores[name] is not None}
            self.rows[-1] |= {"val_loss": validation.loss, "val_seconds": validation.seconds}
        self.publish(self.rows)

    def _reduce_losses(self, trainer: Trainer, pl_module: Any) -> dict[str, Tensor]:
        """Return the epoch's mean of each loss term over all ranks."""
        means = pl_module.losses.compute_means()
        values = trainer.strategy.reduce(torch.tensor(list(means.values()), device=pl_module.device))
        return {f"{name}_loss": value for name, value in zip(means, values, strict=True)}


def _prefix_epoch_loss_keys(losses: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"train/{name}_epoch": value for name, value in {**losses, "loss": sum_losses(losses)}.items()}


def write_history(rows: list[HistoryRow], path: Path) -> None:
    with atomic_write(path) as temporary_path, temporary_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)


def read_history(path: Path) -> list[HistoryRow]:
    """Return the rows that `write_history` wrote, or none if the file is missing or lacks the final validation."""
    try:
        with path.open(newline="", encoding="utf-8") as file:
            rows = [{key: json.loads(text) for key, text in row.items() if text} for row in csv.DictReader(file)]
    except (FileNotFoundError, ValueError, TypeError):
        return []
    return rows if rows and "val_seconds" in rows[-1] else []


def _list_float_state(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
