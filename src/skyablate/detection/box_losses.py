"""The `loss` group: box regression losses. torchvision's versions index by a mask, which synchronizes the device.

Contract: `loss(predicted, target, **options)` takes two float32 tensors (n, 4) of xyxy boxes in pixels, and returns the
unreduced losses (n,). An `nn.Module` class is built from the options instead. If its `forward` has a `weights`
parameter, it also receives weights (n,) that are 0 for rejected and padding pairs, to exclude those from its state.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

EPSILON = 1e-7


class PairGeometry(NamedTuple):
    iou: Tensor  # (n,)
    union: Tensor  # (n,)
    center_offset: Tensor  # (n, 2)
    size: Tensor  # (n, 2)
    target_size: Tensor  # (n, 2)
    enclosing_size: Tensor  # (n, 2)


def compute_geometry(predicted: Tensor, target: Tensor) -> PairGeometry:
    """Return the overlap and the relative position of each pair of xyxy boxes (n, 4)."""
    (start, end), (target_start, target_end) = predicted.split(2, dim=1), target.split(2, dim=1)
    size, target_size = end - start, target_end - target_start
    intersection = _compute_area((torch.minimum(end, target_end) - torch.maximum(start, target_start)).clamp(min=0))
    union = _compute_area(size) + _compute_area(target_size) - intersection + EPSILON
    return PairGeometry(
        iou=intersection / union,
        union=union,
        center_offset=(start + end - target_start - target_end) / 2,
        size=size,
        target_size=target_size,
        enclosing_size=torch.maximum(end, target_end) - torch.minimum(start, target_start),
    )


def _compute_area(size: Tensor) -> Tensor:
    return size[:, 0] * size[:, 1]


def iou(predicted: Tensor, target: Tensor) -> Tensor:
    """Return 1 - IoU."""
    return 1 - compute_geometry(predicted, target).iou


def giou(predicted: Tensor, target: Tensor) -> Tensor:
    """Return 1 - IoU + the fraction of the enclosing box outside the union (Rezatofighi et al., 2019)."""
    pair = compute_geometry(predicted, target)
    return 2 - pair.iou - pair.union / (_compute_area(pair.enclosing_size) + EPSILON)


def ciou(predicted: Tensor, target: Tensor) -> Tensor:
    """Return 1 - IoU + center distance^2 / enclosing diagonal^2 + an aspect ratio term (Zheng et al., 2020)."""
    pair = compute_geometry(predicted, target)
    aspect = (2 / math.pi * (_compute_angle(pair.target_size) - _compute_angle(pair.size))).square()
    alpha = (aspect / (1 - pair.iou + aspect + EPSILON)).detach()
    return _compute_diou_loss(pair) + alpha * aspect


def eiou(predicted: Tensor, target: Tensor) -> Tensor:
    """Return the DIoU loss + each side's squared error / enclosing side^2 (Zhang et al., 2022)."""
    return _compute_eiou_loss(compute_geometry(predicted, target))


def focal_eiou(predicted: Tensor, target: Tensor, gamma: float = 0.5) -> Tensor:
    """Return IoU^gamma x EIoU (Zhang et al., 2022). The weight is detached, or its gradient would lower the IoU."""
    pair = compute_geometry(predicted, target)
    return pair.iou.detach().pow(gamma) * _compute_eiou_loss(pair)


class NormalizedFocalEiou(nn.Module):
    """`focal_eiou` over the batch's mean IoU^gamma, so that the box term is sum(W_i EIoU_i) / sum(W_i).

    This is the form with which Zhang et al. (2022) train. Without the division, low IoUs also lower the box gain.
    """

    def __init__(self, gamma: float = 0.5) -> None:
        super().__init__()
        if gamma < 0:
            raise ValueError(f"gamma must be 0 or more, not {gamma}")
        self.gamma = gamma

    def forward(self, predicted: Tensor, target: Tensor, weights: Tensor) -> Tensor:
        """Return the losses (n,) of two sets of xyxy boxes (n, 4). `weights` (n,) weight the batch's mean."""
        pair = compute_geometry(predicted, target)
        focus = pair.iou.detach().pow(self.gamma)
        return focus * (weights.sum() / (focus * weights).sum().clamp(min=EPSILON)) * _compute_eiou_loss(pair)


def nwd(predicted: Tensor, target: Tensor, constant: float = 12.8) -> Tensor:
    """Return 1 - exp(-W / constant) for the boxes' Gaussian Wasserstein distance W (Wang et al., 2021, eq. 7, 8).

    Unlike IoU, it changes little if a box of a few pixels is shifted by one pixel. `constant` is in pixels.
    """
    pair = compute_geometry(predicted, target)
    distance_sq = pair.center_offset.square().sum(dim=1) + ((pair.size - pair.target_size) / 2).square().sum(dim=1)
    return 1 - (-(distance_sq + EPSILON).sqrt() / constant).exp()


def _compute_angle(size: Tensor) -> Tensor:
    return (size[:, 0] / (size[:, 1] + EPSILON)).atan()


def _compute_diou_loss(pair: PairGeometry) -> Tensor:
    diagonal_sq = pair.enclosing_size.square().sum(dim=1) + EPSILON
    return 1 - pair.iou + pair.center_offset.square().sum(dim=1) / diagonal_sq


def _compute_eiou_loss(pair: PairGeometry) -> Tensor:
    side_errors = (pair.size - pair.target_size).square() / (pair.enclosing_size.square() + EPSILON)
    return _compute_diou_loss(pair) + side_errors.sum(dim=1)
