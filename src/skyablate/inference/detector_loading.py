"""Loading the trainable `Detector` of a run or a checkpoint."""

from skyablate.errors import SkyablateError
from skyablate.inference.backends.torch import load_detector, load_upstream_detector
from skyablate.inference.loading import ModelSource
from skyablate.models import DistanceHead
from skyablate.models.detector import Detector
from skyablate.runs.run_directory import RunDirectory
from skyablate.utils.device import select_device


def load_source_detector(source: ModelSource) -> tuple[Detector, tuple[str, ...]]:
    """Return the detector of `source` on its device, in eval mode and with unfolded batch norms, and its classes."""
    if source.card:
        raise SkyablateError(f"{source.path} is an export, which has no torch layers. Use its run or its .pt file.")
    if source.format == "run":
        detector, class_names = load_detector(RunDirectory(source.path), source.settings.code)
    else:
        detector, class_names = load_upstream_detector(source.path, source.settings)
    if isinstance(detector.head, DistanceHead):
        detector.head.uses_nms = source.settings.scoring.nms
    return detector.to(select_device(source.settings.device)), class_names
