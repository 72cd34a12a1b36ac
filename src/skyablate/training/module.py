"""The LightningModule, which trains and validates any combination of parts."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any, NamedTuple, cast

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from skyablate.builders import build_criterion, build_optimizer_factory
from skyablate.config.schema import Settings
from skyablate.data.datamodule import ValidationBatch
from skyablate.detection import DualCriterion
from skyablate.evaluation.evaluator import Evaluation, get_score_options
from skyablate.inference.backends.torch import TorchBackend
from skyablate.metrics.detection_metric import DetectionMetric
from skyablate.models.detector import Detector, to_network_input
from skyablate.models.weights import derive_seed
from skyablate.records import Detections, Split
from skyablate.structures import Batch, Predictions
from skyablate.training.cuda_graph import FastStep
from skyablate.training.distributed import broadcast_buffers
from skyablate.training.lr_scheduler import Schedule, build_parameter_groups
from skyablate.training.step import LossTerms, apply_criterion, compute_losses, sum_losses
from skyablate.utils.progress import Reporter

# Reading a loss synchronizes the device, so losses are read at most this often.
LOSS_READ_INTERVAL_SECONDS = 0.25
# The loss is a sum over images. With torch's default of 2**16, a short run would skip many of its first updates.
INITIAL_LOSS_SCALE = 2.0**10
MAX_NMS_THREADS = 8


class ValidationResult(NamedTuple):
    evaluation: Evaluation
    loss: float
    seconds: float


class LossBuffer:
    """Collects one epoch's loss terms on the device, and copies them to the host at intervals.

    `new_rows` holds the terms of the steps that the latest `append` copied, and is empty if it copied none.
    """

    def __init__(self) -> None:
        self.new_rows: list[dict[str, float]] = []
        self._pending: list[LossTerms] = []
        self._totals: dict[str, float] = {}
        self._row_count, self._read_time = 0, time.perf_counter()

    def append(self, terms: LossTerms, *, flush: bool) -> None:
        self._pending.append(terms)
        self.new_rows = []
        if flush or not self._row_count or time.perf_counter() - self._read_time > LOSS_READ_INTERVAL_SECONDS:
            values = iter(torch.stack([term for row in self._pending for term in row.values()]).tolist())
            self.new_rows = [{name: next(values) for name in row} for row in self._pending]
            for row in self.new_rows:
                for name, value in row.items():
                    self._totals[name] = self._totals.get(name, 0.0) + value
            self._row_count += len(self.new_rows)
            self._pending, self._read_time = [], time.perf_counter()

    def compute_means(self) -> dict[str, float]:
        return {name: total / self._row_count for name, total in self._totals.items()}


class DetectorModule(LightningModule):
    """Trains `detector`, and validates its moving average `ema.detector` on `val_split`.

    Optimization is manual, because the number of batches per update changes during the warm-up. `validation` is the
    result for the current weights, or None if they have not been validated.
    """

    def __init__(
        self,
        detector: Detector,
        settings: Settings,
        schedule: Schedule,
        val_split: Split,
        precision: str,
        device: torch.device,
        reporter: Reporter,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.detector, self.criterion = detector, build_criterion(settings)
        self.ema = nn.ModuleDict({"detector": copy.deepcopy(detector).requires_grad_(False)}).eval()
        self.settings, self.schedule, self.progress = settings, schedule, schedule.progress
        self.val_split, self.compute_precision, self.reporter = val_split, precision, reporter
        self.scaler = torch.amp.GradScaler(device.type, init_scale=INITIAL_LOSS_SCALE, enabled=precision == "fp16")
        self.fast_step = FastStep(detector, self.criterion, settings, precision, device, self.scaler, reporter)
        self.losses = LossBuffer()
        self.validation: ValidationResult | None = None
        self.has_batch_callbacks = False  # whether a user's callback runs at every step
        self._accumulated_batch_count = 0
        self._was_stopped = False

    @property
    def averaged_detector(self) -> Detector:
        return cast(Detector, self.ema["detector"])

    def configure_optimizers(self) -> Optimizer:
        batches_per_update = max(self.settings.schedule.images_per_update / self.settings.batch_size, 1)
        update_count = self.progress.epochs * math.ceil(self.progress.steps_per_epoch / batches_per_update)
        factory = build_optimizer_factory(self.settings)
        return factory(
            build_parameter_groups(self),
            head=self.detector.head,
            update_count=update_count,
            compute_precision=self.compute_precision,
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["grad_scaler"] = self.scaler.state_dict()
        # Lightning does not store this, and would continue a run that was interrupted after it had stopped early.
        checkpoint["should_stop"] = self.trainer.should_stop

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if scaler_state := checkpoint.get("grad_scaler"):
            self.scaler.load_state_dict(scaler_state)
        self._was_stopped = checkpoint.get("should_stop", False)

    def on_train_start(self) -> None:
        self.trainer.should_stop = self.trainer.should_stop or self._was_stopped
        self._trainable_parameters = [value for name, value in self.named_parameters() if not name.startswith("ema.")]

    def on_train_epoch_start(self) -> None:
        # Parts such as dropout must draw the same random numbers in a resumed run.
        torch.manual_seed(derive_seed(self.settings.seed, f"epoch {self.current_epoch} rank {self.global_rank}"))
        self.losses, self.validation = LossBuffer(), None
        if isinstance(self.criterion, DualCriterion):
            self.criterion.set_epoch(self.current_epoch, self.progress.epochs)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> int | None:
        # Returning -1 makes Lightning end the epoch, which is how `minutes` ends one.
        return -1 if self.progress.is_epoch_complete else None

    def training_step(self, batch: Batch, batch_idx: int) -> LossTerms:
        """Accumulate the gradients of `batch`, update the weights if that is due, and return the loss and its terms."""
        # YOLOv5's recipe sums the loss over the images of a batch, and DDP averages over the ranks.
        image_count = len(batch.images) * self.trainer.world_size
        if batch_idx == 0 or self.has_batch_callbacks:
            self.fast_step.invalidate_if_model_changed()
        terms = self.fast_step.accumulate_gradients(batch)
        if terms is None:
            terms = compute_losses(self.detector, self.criterion, batch, self.compute_precision)
        loss = sum_losses(terms)
        self.manual_backward(self.scaler.scale(loss * image_count))
        terms = {name: term.detach() for name, term in terms.items()}

        optimizer: Any = self.optimizers()
        self._accumulated_batch_count += 1
        is_update_due = self._accumulated_batch_count >= self.schedule.get_accumulation_length()
        self.progress.advance(self.trainer, self.fast_step.setup_seconds)
        # Updating at the end of an epoch too leaves no gradient that a checkpoint would have to hold.
        if is_update_due or self.progress.is_epoch_complete:
            self._update_weights(optimizer)

        self.losses.append(terms, flush=self.progress.is_epoch_complete)
        # `log` costs a tenth of a captured step, so it is called only if a logger or a user's callback reads the value.
        if (
            self.trainer._logger_connector.should_update_logs
            or self.has_batch_callbacks
            or self.progress.is_epoch_complete
        ):
            self.log_dict({"train/loss": loss.detach(), **{f"train/{name}_loss": term for name, term in terms.items()}})
            self.log_dict({"lr": optimizer.param_groups[0]["lr"], "epoch": self.current_epoch + 1.0})
        return {**terms, "loss": loss.detach()}

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Backpropagate, unless the fast step has done so. Lightning calls the backward hooks in both cases."""
        if loss.requires_grad:
            super().backward(loss, *args, **kwargs)

    def _update_weights(self, optimizer: Any) -> None:
        self.scaler.unscale_(optimizer.optimizer)
        max_norm = self.settings.schedule.clip_norm
        gradient_norm = torch.nn.utils.clip_grad_norm_(self._trainable_parameters, max_norm, foreach=True)
        # `GradScaler.step` would bypass Lightning's step count, and leave an overflow to Muon, which does not check.
        if not self.scaler.is_enabled() or gradient_norm.isfinite():
            optimizer.step()
        self.scaler.update()
        optimizer.optimizer.zero_grad()
        self._accumulated_batch_count = 0

    def on_validation_start(self) -> None:
        self._validation_start_time = time.perf_counter()
        self.fast_step.release_graphs()
        broadcast_buffers(self.ema)
        self._backend = TorchBackend(self.averaged_detector, self.settings.scoring)
        is_partial = self.settings.is_debugging or self.trainer.sanity_checking
        metric = DetectionMetric(self.val_split, allow_partial=is_partial, **get_score_options(self.settings))
        # Validation must not change the state of a loss. The tuple keeps both out of the `state_dict`.
        self._validation_state = copy.deepcopy(self.criterion), metric
        if self.trainer.world_size > 1:
            metric.to(self.device)
        self._nms_pool = ThreadPoolExecutor(MAX_NMS_THREADS)
        self._pending_detections: Iterator[tuple[int, Detections]] = iter(())

    def validation_step(self, batch: ValidationBatch, batch_idx: int) -> Tensor:
        """Log the loss of the averaged weights in float32, and add their detections to the metric."""
        backend, (criterion, _) = self._backend, self._validation_state
        # On a CPU the network is fastest on single images, and the loss on whole batches.
        chunks = [batch.images] if backend.prefers_batches else batch.images.split(1)
        outputs = [backend.network(to_network_input(images)) for images in chunks]
        terms = apply_criterion(backend.network, criterion, _concatenate_predictions(outputs), batch.targets)
        loss = sum_losses(terms)
        values = {"val/loss": loss, **{f"val/{name}_loss": term for name, term in terms.items()}}
        self.log_dict(values, batch_size=len(batch.indices), sync_dist=True)

        boxes, scores = (chain(*arrays) for arrays in zip(*map(backend.decode_to_host, outputs), strict=True))
        self._update_metric()
        # Beside a GPU, NMS runs in threads during the next batch's forward pass. On a CPU, torch occupies all cores.
        map_images: Callable[..., Iterator[Detections]] = map if self.device.type == "cpu" else self._nms_pool.map
        original_sizes = [self.val_split.records[index].image.size for index in batch.indices]
        detections = map_images(backend.postprocess, boxes, scores, batch.scaled_sizes, original_sizes)
        self._pending_detections = zip(batch.indices, detections, strict=True)
        if self.current_epoch + 1 >= self.progress.epochs:
            self.reporter.report_progress("Scoring", batch_idx + 1, int(self.trainer.num_val_batches[0]))
        return loss

    def on_validation_epoch_end(self) -> None:
        self._update_metric()
        self._nms_pool.shutdown()
        _, metric = self._validation_state
        evaluation = Evaluation.from_protocols(metric.compute(), metric.gather_detections())
        self.log_dict({**dict(_flatten_scores("val", evaluation.scores)), "epoch": self._get_completed_epochs()})
        seconds = time.perf_counter() - self._validation_start_time
        self.validation = ValidationResult(evaluation, self.trainer.callback_metrics["val/loss"].item(), seconds)
        del self._backend, self._validation_state

    def _get_completed_epochs(self) -> float:
        return float(self.current_epoch + (self.trainer.state.fn == "fit"))

    def _update_metric(self) -> None:
        _, metric = self._validation_state
        for index, detections in self._pending_detections:
            metric.update(index, detections)


def _concatenate_predictions(outputs: list[Predictions]) -> Predictions:
    """Join the predictions for several batches of one image shape."""
    fields = zip(*outputs, strict=True)
    return Predictions._make(torch.cat(values) if torch.is_tensor(values[0]) else values[0] for values in fields)


def _flatten_scores(prefix: str, scores: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """Yield the scalar entries of the nested `scores`, with keys such as `val/visdrone/ap50`."""
    for name, value in scores.items():
        if isinstance(value, dict):
            yield from _flatten_scores(f"{prefix}/{name}", value)
        elif isinstance(value, float):
            yield f"{prefix}/{name}", value
