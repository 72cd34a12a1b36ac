"""Inner-IoU, a box loss on rescaled auxiliary boxes (Zhang, Xu and Zhang, 2023, arXiv 2311.02877)."""

import torch
from torch import Tensor

from skyablate.detection.box_losses import ciou, eiou, giou, iou
from skyablate.detection.scylla_iou import siou

BASE_LOSSES = {"iou": iou, "giou": giou, "ciou": ciou, "eiou": eiou, "siou": siou}


def inner_iou(predicted: Tensor, target: Tensor, ratio: float = 1.15, base: str = "ciou") -> Tensor:
    """Return the `base` loss + IoU - the IoU of both boxes after scaling them by `ratio` about their centers.

    A `ratio` below 1 increases the gradient of pairs with a high IoU, and one above 1 that of pairs with a low IoU.
    """
    if base not in BASE_LOSSES:
        raise ValueError(f"base must be one of {', '.join(BASE_LOSSES)}, not {base!r}")
    if ratio <= 0:
        raise ValueError(f"ratio must be positive, not {ratio}")
    inner_losses = iou(_scale_boxes(predicted, ratio), _scale_boxes(target, ratio))
    return BASE_LOSSES[base](predicted, target) - iou(predicted, target) + inner_losses


def _scale_boxes(boxes: Tensor, ratio: float) -> Tensor:
    start, end = boxes.split(2, dim=1)
    margin = (end - start) * ((ratio - 1) / 2)
    return torch.cat([start - margin, end + margin], dim=1)
