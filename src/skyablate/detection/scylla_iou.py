"""SIoU, a box loss with angle, distance and shape costs (Gevorgyan, 2022, arXiv 2205.12740)."""

import torch
from torch import Tensor

from skyablate.detection.box_losses import EPSILON, compute_geometry


def siou(predicted: Tensor, target: Tensor, theta: float = 4.0) -> Tensor:
    """Return 1 - IoU + (distance cost + shape cost) / 2. `theta` is the exponent of the shape cost."""
    if theta < 1:
        raise ValueError(f"theta must be at least 1, not {theta}")
    pair = compute_geometry(predicted, target)
    offset = pair.center_offset
    # The paper's 1 - 2 sin^2(arcsin(dy / distance) - pi / 4), without the infinite gradient of arcsin at 1.
    angle_cost = 2 * (offset[:, :1] * offset[:, 1:]).abs() / (offset.square().sum(dim=1, keepdim=True) + EPSILON)
    distance_cost = 1 - ((angle_cost - 2) * (offset / (pair.enclosing_size + EPSILON)).square()).exp()
    side_errors = (pair.size - pair.target_size).abs() / (torch.maximum(pair.size, pair.target_size) + EPSILON)
    shape_cost = (1 - (-side_errors).exp()).pow(theta)
    return 1 - pair.iou + (distance_cost + shape_cost).sum(dim=1) / 2
