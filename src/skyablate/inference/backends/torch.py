"""The torch backend, and loading its detector from a run or a YOLO `.pt` checkpoint."""

import copy
from pathlib import Path

import torch
from torch import Tensor, nn

from skyablate.builders import build_detector
from skyablate.config.schema import CodeSource, ScoringSettings, Settings
from skyablate.errors import SkyablateError
from skyablate.inference.backends.base import InferenceBackend
from skyablate.models import DistanceHead
from skyablate.models.checkpoints import read_checkpoint
from skyablate.models.detector import Detector, to_network_input
from skyablate.models.weights import read_weights
from skyablate.nn.layers import fold_batch_norms
from skyablate.ops.nms import MAX_CANDIDATES, FloatArray
from skyablate.records import Pixels
from skyablate.runs.damage import check_weights
from skyablate.runs.run_code import list_model_targets, select_run_code
from skyablate.runs.run_directory import RunDirectory
from skyablate.structures import Predictions
from skyablate.utils.device import DTYPES, autocast_to, configure_backends, get_device_name


class TorchBackend(InferenceBackend):
    """Runs a frozen copy of `detector`. Evaluation always uses float32, so that metrics do not depend on hardware."""

    runtime = "torch"

    def __init__(self, detector: Detector, scoring: ScoringSettings, precision: str = "float32") -> None:
        super().__init__(detector.stride, scoring)
        self.network = copy.deepcopy(detector).eval().requires_grad_(False)
        if isinstance(self.network.head, DistanceHead):
            self.network.head.uses_nms = scoring.nms
        fold_batch_norms(self.network)
        self.network.to(memory_format=torch.channels_last)
        self.device = next(self.network.parameters()).device
        self.device_description, self.precision = get_device_name(self.device), precision
        # The feature maps of one image fit in a CPU's cache, and those of a batch do not.
        self.prefers_batches = self.device.type != "cpu"
        if self.device.type == "cuda":
            configure_backends()
        if precision != "float32":
            # Autocast would convert these weights again for every image.
            for module in self.network.modules():
                if isinstance(module, nn.Conv2d):
                    module.to(DTYPES[precision])

    def set_num_streams(self, num_streams: int) -> None:
        """Divide torch's threads among `num_streams` callers, for the rest of the process."""
        self.num_streams = num_streams
        torch.set_num_threads(max(torch.get_num_threads() // num_streams, 1))

    def to_input(self, batch: Pixels) -> Tensor:
        return to_network_input(torch.from_numpy(batch).to(self.device))

    @torch.inference_mode()
    def forward(self, inputs: Tensor) -> tuple[FloatArray, FloatArray]:
        with autocast_to(self.precision, self.device):
            predictions = self.network(inputs)
        return self.decode_to_host(predictions)

    def decode_to_host(self, predictions: Predictions) -> tuple[FloatArray, FloatArray]:
        """Return the boxes (batch, priors, 4) and scores (batch, priors, classes) of the candidate priors."""
        boxes, scores = self.network.assigner.decode(predictions), predictions.compute_scores()
        if not scores.is_cpu and scores.shape[1] > MAX_CANDIDATES and self.class_mapping is None:
            # No other prior can be an NMS candidate, so only these are copied from the device.
            indices = scores.amax(dim=2, keepdim=True).topk(MAX_CANDIDATES, dim=1).indices.sort(dim=1).values
            boxes, scores = boxes.take_along_dim(indices, dim=1), scores.take_along_dim(indices, dim=1)
        return boxes.cpu().numpy(), scores.cpu().numpy()


def load_detector(run: RunDirectory, code: CodeSource = "checked") -> tuple[Detector, tuple[str, ...]]:
    """Return the final EMA model of `run` with its anchors, and its class names. `code` is the key of that name."""
    check_weights(run)
    settings, weights = run.read_settings(), read_weights(run.weights)
    select_run_code(run, list_model_targets(settings), code)
    detector = build_detector(settings, len(weights.classes))
    error_message = f"The weights in {run.weights} do not match the model that {run.config} describes."
    return _load_state_dict(detector, weights.tensors, error_message), weights.classes


def load_upstream_detector(path: Path, settings: Settings) -> tuple[Detector, tuple[str, ...]]:
    """Return the model in the `.pt` file `path`, whose architecture `settings` describe, and its class names."""
    checkpoint = read_checkpoint(path, require_silu=True)
    detector = build_detector(settings, len(checkpoint.classes))
    error_message = (
        f"{path} does not have the architecture of {checkpoint.family} at any scale: its layers were changed, pruned "
        "or fused" + ", or it does not have three anchors per level" * (checkpoint.family == "yolov5") + "."
    )
    return _load_state_dict(detector, checkpoint.tensors, error_message), checkpoint.classes


def _load_state_dict(detector: Detector, state_dict: dict[str, Tensor], error_message: str) -> Detector:
    try:
        detector.load_state_dict(state_dict)
    except RuntimeError:
        raise SkyablateError(error_message) from None
    return detector.eval()
