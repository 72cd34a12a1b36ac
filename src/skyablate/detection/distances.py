"""Boxes as the left, top, right and bottom distances from a cell's center, in strides (Tian et al., FCOS, 2019)."""

import torch
from torch import Tensor


def decode_distances(distances: Tensor, centers: Tensor, strides: Tensor | int) -> Tensor:
    """Return xyxy boxes (..., 4) for `distances` (..., 4) from `centers` (..., 2), which are in pixels."""
    before, after = (distances * strides).split(2, dim=-1)
    return torch.cat([centers - before, centers + after], dim=-1)


def collapse_inverted_boxes(boxes: Tensor) -> Tensor:
    """Give a size of 0 to each side of xyxy `boxes` (..., 4) that negative distances have inverted."""
    return torch.cat([boxes[..., :2], torch.maximum(boxes[..., :2], boxes[..., 2:])], dim=-1)


def encode_distances(boxes: Tensor, centers: Tensor, strides: Tensor | int) -> Tensor:
    """Return the distances (..., 4) that `decode_distances` converts to `boxes`."""
    return torch.cat([centers - boxes[..., :2], boxes[..., 2:] - centers], dim=-1) / strides
