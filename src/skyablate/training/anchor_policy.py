"""Decides whether a job's anchors are fitted to its labels, in the same way for every row of a study."""

import numpy as np
import torch
from torch import Tensor

from skyablate.config.schema import Settings
from skyablate.detection.anchor_assigner import AnchorAssigner
from skyablate.records import Split

REFERENCE_RESOLUTION = 640
REFERENCE_LEVELS = ("p3", "p4", "p5")


def resolve_anchor_policy(settings: Settings, train: Split, has_trained_head: bool) -> str:
    """Return `fit`, `keep` or `coverage` for the `fit_policy` of an `AnchorAssigner`.

    `auto` applies YOLOv5's coverage rule to one reference model and size, so that the decision depends on the data
    and not on the row. Fitting is not always better: where the anchors already match, it gives coarse levels anchors
    far below their stride.
    """
    if not settings.assigner.get("refit", True):
        return "keep"
    if settings.anchors != "auto":
        return settings.anchors
    # A trained head predicts multiples of its anchors, so other anchors would rescale all of its boxes.
    if has_trained_head:
        return "keep"
    anchors = settings.assigner["anchors"]
    levels = [level for level in REFERENCE_LEVELS if level in anchors] or list(anchors)
    reference = AnchorAssigner(levels, anchors, settings.assigner["max_ratio"], refit=False)
    sizes = _compute_box_sizes(train, round(REFERENCE_RESOLUTION * settings.budget.shrink))
    return "fit" if reference.has_low_coverage(sizes) else "keep"


def _compute_box_sizes(split: Split, longer_side: int) -> Tensor:
    """Return the widths and heights (N, 2) of the boxes of `split`, with each image resized to `longer_side`."""
    sizes = [
        (record.boxes[:, 2:] - record.boxes[:, :2]) * longer_side / max(record.image.size) for record in split.records
    ]
    return torch.from_numpy(np.concatenate(sizes)).float()
