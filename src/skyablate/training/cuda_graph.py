"""The fast training step: forward pass, assignment, loss and backward pass, replayed as one CUDA graph.

At small batch sizes an eager step is bound by kernel launches. A graph needs fixed shapes, so the labels are padded to
a bucket size, and there is one graph for each combination of image shape and bucket size. Each combination is verified
against an eager step before it is used. After any failure or difference, the run continues in eager mode.
"""

import logging
import os
import time
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skyablate.config.schema import Settings
from skyablate.detection import Criterion
from skyablate.errors import SkyablateError, format_error
from skyablate.models.detector import Detector
from skyablate.nn.kernels.norm_activation import enable_cuda_kernels
from skyablate.structures import PADDING_BOX_SIDE, Batch, Targets
from skyablate.training.graph_recorder import GraphRecorder
from skyablate.training.step import LossTerms, apply_criterion, collect_modules, forward_with_autocast, sum_losses
from skyablate.training.step_verification import (
    COMPILED_TOLERANCES,
    REPLAY_TOLERANCES,
    AttributeSnapshot,
    check_outputs_close,
    forbid_host_dependence,
    preserve_state,
    verify_triton_kernels,
)
from skyablate.utils.device import DTYPES
from skyablate.utils.files import get_cache_directory
from skyablate.utils.progress import Reporter

MIN_BUCKET_SIZE = 256
# The host enqueues at most this many steps ahead of the device, since each holds its batch in device memory.
MAX_QUEUED_STEPS = 3
# A model that callbacks change at this many consecutive steps would spend its time on capturing.
MAX_CONSECUTIVE_CHANGES = 3

logger = logging.getLogger(__name__)


class _CapturedStep(NamedTuple):
    inputs: Batch  # static: the batch is copied here before a replay
    replay: Callable[[], Any]
    term_names: list[str]
    gradient_indices: list[int]  # of the parameters that get a gradient


class FastStep:
    """Accumulates gradients by replaying CUDA graphs, if the settings, the device and the model allow that.

    `mode` is `cuda_graph`, `compiled` (`compile=true` on a CPU) or `eager`.
    """

    def __init__(
        self,
        detector: Detector,
        criterion: Criterion,
        settings: Settings,
        precision: str,
        device: torch.device,
        scaler: torch.amp.GradScaler,
        reporter: Reporter,
    ) -> None:
        self.detector, self.criterion, self.precision, self.device = detector, criterion, precision, device
        self.scaler, self.reporter = scaler, reporter
        self.mode = select_mode(settings, device)
        self.uses_compiler = self.mode != "eager" and settings.compile is True
        self.uses_triton_kernels = False
        self.fallback_reason: str | None = None
        self.setup_seconds = 0.0  # of the latest step
        self._full_batch_size = settings.batch_size
        self._model = collect_modules(detector, criterion)
        self._steps: dict[tuple[int, ...], _CapturedStep] = {}
        self._verified_shapes: set[tuple[int, ...]] = set()
        self._gradients: dict[Tensor, Tensor] = {}
        self._attributes: AttributeSnapshot | None = None  # when the graphs were verified
        self._consecutive_changes = 0
        self._recorder: GraphRecorder | None = None
        self._step_events: deque[torch.cuda.Event] = deque()

    def describe_execution_mode(self) -> dict[str, Any]:
        """Return the `train_step` entry of `result.json`."""
        return {
            "mode": self.mode,
            "compiled": self.uses_compiler,
            "triton_kernels": self.uses_triton_kernels,
            "fallback_reason": self.fallback_reason,
        }

    def accumulate_gradients(self, batch: Batch) -> LossTerms | None:
        """Add the gradient of the loss, summed over the images and scaled, to the `grad` of each parameter.

        Returns the detached loss terms. In eager mode it changes nothing and returns None.
        """
        self.setup_seconds = 0.0
        if self.mode == "eager":
            return None
        shape = (*batch.images.shape, select_bucket_size(len(batch.targets.boxes)))
        if shape in self._steps:
            self._consecutive_changes = 0
        else:
            start_time = time.perf_counter()
            try:
                self._prepare_graph(shape, batch)
            except Exception as error:
                logger.info("The fast step failed.", exc_info=True)
                self._fall_back(format_error(error))
            self.setup_seconds = time.perf_counter() - start_time
            if self.mode == "eager":
                self.release_graphs()
                return None

        step = self._steps[shape]
        parameters = [self._parameters[index] for index in step.gradient_indices]
        if detached := [parameter for parameter in parameters if parameter.grad is None]:
            torch._foreach_zero_([self._gradients[parameter] for parameter in detached])
            for parameter in detached:
                parameter.grad = self._gradients[parameter]
        copy_padded_batch(batch, step.inputs)
        terms = dict(zip(step.term_names, step.replay().clone().unbind(), strict=True))
        self._limit_queue()
        return terms

    def invalidate_if_model_changed(self) -> None:
        """Discard the graphs if a Python attribute of the model has changed, since a graph holds its old value."""
        if self.mode != "eager" and self._attributes and self._attributes.find_difference(self._snapshot_attributes()):
            self._consecutive_changes += 1
            self._attributes = None
            self._verified_shapes.clear()
            self.release_graphs()

    def release_graphs(self) -> None:
        """Free the graphs' memory for other work. They are captured again when a step needs them."""
        self._steps.clear()
        self._step_events.clear()
        if self._recorder:
            self._recorder.release_memory()

    def allocate_gradients(self) -> None:
        """Give each trainable parameter a gradient buffer at a fixed address, which all graphs add to."""
        self._parameters = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        for parameter in self._parameters:
            if parameter not in self._gradients:
                self._gradients[parameter] = torch.zeros_like(parameter)

    def _snapshot_attributes(self) -> AttributeSnapshot:
        return AttributeSnapshot(detector=self.detector, criterion=self.criterion)

    def _fall_back(self, reason: str) -> None:
        self.mode, self.fallback_reason = "eager", reason[:500]
        self.uses_compiler = self.uses_triton_kernels = False
        self.reporter.report_message(
            f"Training in eager mode, which is slower, because the fast step failed: {self.fallback_reason}"
        )

    def _select_kernels(self) -> None:
        """Use the Triton kernels if they compile and agree with torch's layers. A graph is faster even without them."""
        if self.device.type == "cuda":
            try:
                verify_triton_kernels(self.detector, DTYPES[self.precision], self.device)
                self.uses_triton_kernels = True
            except Exception as error:
                self.reporter.report_message(
                    f"Training without the fused batch norm kernels: {format_error(error)[:500]}"
                )

    def _prepare_graph(self, shape: tuple[int, ...], batch: Batch) -> None:
        """Capture the step for `shape`, and verify it if that has not been done. The model's state is preserved."""
        if self._consecutive_changes >= MAX_CONSECUTIVE_CHANGES:
            raise SkyablateError("a callback changes attributes of the model at every step.")
        if self._recorder is None:
            self._recorder = GraphRecorder(self.device)
            self._select_kernels()
            # The scaler allocates its scale at first use, which must not happen within a graph's memory pool.
            self.scaler.scale(torch.zeros((), device=self.device))
        self.allocate_gradients()
        inputs = allocate_padded_batch(batch, shape[-1])
        # A short last batch occurs once per epoch, which does not repay compiling the network for a second shape.
        is_compiled = self.uses_compiler and len(batch.images) == self._full_batch_size
        run_step = partial(self.run_step, is_compiled=is_compiled)
        with enable_cuda_kernels(self.uses_triton_kernels):
            if shape in self._verified_shapes:
                self._steps[shape] = self._capture_step(run_step, inputs)
                return
            # Eager steps allocate outside the graphs' pool, so the peak would otherwise be that of two steps.
            self.release_graphs()
            self._steps[shape] = self._capture_and_verify(run_step, batch, inputs, is_compiled)
        self._verified_shapes.add(shape)
        self._attributes = self._snapshot_attributes()

    def _capture_and_verify(
        self, run_step: Callable[..., Any], batch: Batch, inputs: Batch, is_compiled: bool
    ) -> _CapturedStep:
        assert self._recorder
        gradients, buffers = [self._gradients[parameter] for parameter in self._parameters], list(self._model.buffers())

        def observe_step(function: Callable[[], Tensor]) -> list[Tensor]:
            """Return the loss terms, buffers and gradient after `function`, and undo its effects."""
            with preserve_state([*gradients, *buffers], self.device):
                torch._foreach_zero_(gradients)
                return [_flatten(tensors) for tensors in ([function()], buffers, gradients)]

        initial_attributes = self._snapshot_attributes()
        try:
            with self._recorder.use_capture_stream():
                # The first call initializes libraries, compiles kernels and fills the caches of parts.
                observe_step(lambda: run_step(inputs)[0])
                with forbid_host_dependence(self.detector, self.criterion, self.device):
                    expected = observe_step(lambda: self.run_step(batch, is_compiled=False)[0])
            step = self._capture_step(run_step, inputs)
            actual = observe_step(step.replay)
            check_outputs_close(actual, expected, COMPILED_TOLERANCES if is_compiled else REPLAY_TOLERANCES)
        except Exception:
            initial_attributes.restore()
            raise
        return step

    def _capture_step(self, run_step: Callable[..., Any], inputs: Batch) -> _CapturedStep:
        assert self._recorder
        outputs: list[Any] = []

        def run_captured_step() -> Tensor:
            values, *outputs[:] = run_step(inputs)
            return values

        if self.device.type == "cpu":
            with preserve_state([*self._gradients.values(), *self._model.buffers()], self.device):
                run_captured_step()
        replay = self._recorder.capture(run_captured_step)
        return _CapturedStep(inputs, replay, *outputs)

    def run_step(self, batch: Batch, *, is_compiled: bool) -> tuple[Tensor, list[str], list[int]]:
        """Run one step eagerly. Returns the stacked loss terms, their names and the indices of the used parameters."""
        network = _compile_network() if is_compiled else forward_with_autocast
        predictions = network(self.detector, batch.images, self.precision)
        terms = apply_criterion(self.detector, self.criterion, predictions, batch.targets)
        loss = self.scaler.scale(sum_losses(terms) * len(batch.images))
        # `backward` would launch one kernel per parameter to accumulate.
        gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        indices = [index for index, gradient in enumerate(gradients) if gradient is not None]
        totals = [self._gradients[self._parameters[index]] for index in indices]
        torch._foreach_add_(totals, [gradients[index] for index in indices])
        return torch.stack(list(terms.values())).detach(), list(terms), indices

    def _limit_queue(self) -> None:
        if self.device.type == "cuda":
            self._step_events.append(torch.cuda.Event(blocking=True))
            self._step_events[-1].record()
            if len(self._step_events) > MAX_QUEUED_STEPS:
                self._step_events.popleft().synchronize()


def select_mode(settings: Settings, device: torch.device) -> str:
    """Return the mode that a run starts in. DDP's gradient hooks and anomaly detection need an eager backward pass."""
    if settings.compile is False or settings.devices > 1 or settings.trainer.get("detect_anomaly"):
        return "eager"
    if device.type == "cuda":
        return "cuda_graph"
    # On a CPU, the Numba kernels are faster than the compiler's.
    return "compiled" if settings.compile is True else "eager"


def select_bucket_size(box_count: int) -> int:
    """Return the power of two that `box_count` labels are padded to."""
    return max(MIN_BUCKET_SIZE, 1 << box_count.bit_length())


def allocate_padded_batch(batch: Batch, bucket_size: int) -> Batch:
    """Return a copy of `batch` with its targets padded to `bucket_size` rows."""
    targets = Targets(*(tensor.new_empty(bucket_size, *tensor.shape[1:]) for tensor in batch.targets))
    padded = Batch(torch.empty_like(batch.images), targets)
    copy_padded_batch(batch, padded)
    return padded


def copy_padded_batch(source: Batch, destination: Batch) -> None:
    """Copy `source` into `destination`, and fill its remaining target rows with padding boxes."""
    box_count = len(source.targets.boxes)
    destination.images.copy_(source.images)
    for source_tensor, destination_tensor in zip(source.targets, destination.targets, strict=True):
        destination_tensor.zero_()[:box_count] = source_tensor
    destination.targets.boxes[box_count:, 2:].fill_(PADDING_BOX_SIDE)


def _flatten(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().float() for tensor in tensors])


@cache
def _compile_network() -> Callable[..., Any]:
    # Beside the image cache, so that the seeds of a row share the compiled code on any node.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(get_cache_directory() / "compiled"))
    # torch's own random kernels make dropout draw what it draws in the eager step.
    return torch.compile(forward_with_autocast, dynamic=False, options={"fallback_random": True})
