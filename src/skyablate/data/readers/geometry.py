"""Convert the shapes that labeling tools write to axis-aligned xyxy boxes."""

import math
from collections.abc import Sequence

import numpy as np

from skyablate.records import Boxes


def order_corners(boxes: Boxes) -> tuple[Boxes, int]:
    """Return `boxes` (N, 4) with the top left corner first, and the number that were drawn from another corner."""
    is_flipped = boxes[:, 2:] < boxes[:, :2]
    if not is_flipped.any():
        return boxes, 0
    return np.where(np.tile(is_flipped, 2), boxes[:, [2, 3, 0, 1]], boxes), int(is_flipped.any(axis=1).sum())


def enclose_points(xs: Sequence[float], ys: Sequence[float]) -> list[float]:
    return [min(xs), min(ys), max(xs), max(ys)]


def enclose_rotated_box(x: float, y: float, width: float, height: float, radians: float) -> list[float]:
    """Return the box around a `width` x `height` rectangle that is rotated about its center `x`, `y`."""
    cosine, sine, width, height = abs(math.cos(radians)), abs(math.sin(radians)), abs(width), abs(height)
    half_width, half_height = (width * cosine + height * sine) / 2, (width * sine + height * cosine) / 2
    return [round(edge, 9) + 0.0 for edge in (x - half_width, y - half_height, x + half_width, y + half_height)]
