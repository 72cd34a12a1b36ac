"""Box geometry in NumPy. Boxes have shape (..., 4), and their leading dimensions broadcast."""

from typing import Literal

import numpy as np

BoxFormat = Literal["xyxy", "xywh"]


def to_xyxy(xywh: np.ndarray) -> np.ndarray:
    return np.concatenate([xywh[..., :2], xywh[..., :2] + xywh[..., 2:]], axis=-1)


def clip_boxes(boxes: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Clip xyxy `boxes` to the xyxy rectangles `bounds`."""
    return np.minimum(np.maximum(boxes, bounds[..., [0, 1, 0, 1]]), bounds[..., [2, 3, 2, 3]])


def compute_area(boxes: np.ndarray, box_format: BoxFormat = "xyxy") -> np.ndarray:
    if box_format == "xywh":
        return boxes[..., 2] * boxes[..., 3]
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_intersection(first: np.ndarray, second: np.ndarray, box_format: BoxFormat = "xyxy") -> np.ndarray:
    if box_format == "xywh":
        first, second = to_xyxy(first), to_xyxy(second)
    width, height = (
        np.minimum(first[..., axis + 2], second[..., axis + 2]) - np.maximum(first[..., axis], second[..., axis])
        for axis in (0, 1)
    )
    return width.clip(min=0) * height.clip(min=0)


def compute_iou(first: np.ndarray, second: np.ndarray, box_format: BoxFormat = "xyxy") -> np.ndarray:
    """Return the elementwise IoU. For xywh it rounds as pycocotools does, so that pairs at a threshold agree."""
    intersection = compute_intersection(first, second, box_format)
    union = compute_area(first, box_format) + compute_area(second, box_format) - intersection
    return intersection / np.where(intersection > 0, union, 1)
