"""Augmentation of one sample: mosaic with random scale and translation, and the albumentations transforms."""

import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from skyablate.errors import SkyablateError
from skyablate.records import PADDING_GRAY, Pixels

MIN_BOX_SIDE = 2
MIN_MOSAIC_VISIBILITY = 0.1


class Sample(NamedTuple):
    image: Pixels  # (H, W, 3)
    boxes: NDArray[np.float32]  # (N, 5): xyxy and the label


def build_mosaic(tiles: Sequence[Sample], image_size: int, scale: float, translate: float, rng: Generator) -> Sample:
    """Build a square sample from one centered tile, or from four that meet at a random point.

    The result is zoomed by up to 1 +/- `scale`, and shifted by up to `translate * image_size` along each axis.
    """
    sizes = np.array([tile.image.shape[1::-1] for tile in tiles])
    if len(tiles) == 1:
        offsets = -sizes / 2
    else:
        offsets = rng.uniform(-image_size / 2, image_size / 2, 2) - sizes * [(1, 1), (0, 1), (1, 0), (0, 0)]
    zoom = rng.uniform(1 - scale, 1 + scale)
    origins = offsets * zoom + image_size * rng.uniform(0.5 - translate, 0.5 + translate, 2)

    image = np.full((image_size, image_size, 3), PADDING_GRAY, np.uint8)
    boxes = [_paste_tile(tile, image, zoom, origin) for tile, origin in zip(tiles, origins, strict=True)]
    return Sample(image, clip_and_filter_boxes(np.concatenate(boxes), image_size, MIN_MOSAIC_VISIBILITY))


def _paste_tile(tile: Sample, image: Pixels, zoom: float, origin: NDArray[np.float64]) -> NDArray[np.float32]:
    """Resize `tile` by `zoom` into `image`, with its top left at `origin`. Return its boxes in `image` coordinates.

    Resizing is several times faster than warping, but needs an integer offset, so tile and boxes shift by up to 0.5 px.
    """
    (columns, left), (rows, top) = (_compute_visible_slice(offset, zoom, len(image)) for offset in origin.tolist())
    source = tile.image[rows, columns]
    if min(source.shape[:2]) * zoom >= 1:
        resized = cv2.resize(source, None, fx=zoom, fy=zoom)
        visible = resized[max(-top, 0) : max(len(image) - top, 0), max(-left, 0) : max(len(image) - left, 0)]
        image[max(top, 0) :, max(left, 0) :][: visible.shape[0], : visible.shape[1]] = visible
    dx, dy = left - columns.start * zoom, top - rows.start * zoom
    return (tile.boxes * [zoom, zoom, zoom, zoom, 1] + [dx, dy, dx, dy, 0]).astype(np.float32)


def _compute_visible_slice(offset: float, zoom: float, image_size: int) -> tuple[slice, int]:
    """Return, along one axis, the slice of a tile at `offset` that is visible, and its start in the output image."""
    start, stop = max(math.floor(-offset / zoom) - 1, 0), max(math.ceil((image_size - offset) / zoom) + 1, 0)
    return slice(start, stop), round(offset + start * zoom)


def clip_and_filter_boxes(boxes: np.ndarray, image_size: int, min_visibility: float) -> np.ndarray:
    """Clip `boxes` (N, 5) to `[0, image_size]` in place.

    Return those with both sides above `MIN_BOX_SIDE` and a visible area fraction above `min_visibility`.
    """
    full_areas = (boxes[:, 2:4] - boxes[:, :2]).prod(axis=1)
    boxes[:, :4] = boxes[:, :4].clip(0, image_size)
    sizes = boxes[:, 2:4] - boxes[:, :2]
    return boxes[(sizes > MIN_BOX_SIDE).all(axis=1) & (sizes.prod(axis=1) > min_visibility * full_areas)]


class TransformPipeline:
    """Applies the albumentations transforms of `augment.transforms`, which must preserve dtype and shape, in order."""

    def __init__(self, transforms: Sequence[Any]) -> None:
        import albumentations  # imported lazily: it takes most of a second, and inference does not need it

        # Boxes are always filtered at the end. Filtering after each transform matters only if several move boxes.
        spatial_count = sum(not isinstance(transform, albumentations.ImageOnlyTransform) for transform in transforms)
        is_nested = any(isinstance(transform, albumentations.BaseCompose) for transform in transforms)
        # The fifth column of the boxes carries the labels.
        bbox_params = albumentations.BboxParams("albumentations", check_each_transform=spatial_count > 1 or is_nested)
        self._compose = albumentations.Compose(list(transforms), bbox_params=bbox_params)

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        # All transforms share `rng`. `Compose(seed=)` would give each the same sequence, and so correlate two flips.
        self._compose.set_random_state(rng, random.Random(rng.bytes(8)))
        height, width, _ = sample.image.shape
        box_scale = np.array([width, height, width, height, 1], np.float32)
        output = self._compose(image=sample.image, bboxes=sample.boxes / box_scale)
        image = output["image"]
        if (image.dtype, image.shape) != (sample.image.dtype, sample.image.shape):
            raise SkyablateError(
                f"augment.transforms converted a uint8 image of shape {sample.image.shape} to {image.dtype} "
                f"{tuple(image.shape)}. Transforms must preserve dtype and shape: evaluation does not apply them, and "
                "the network normalizes its input."
            )
        return Sample(image, np.asarray(output["bboxes"], np.float32).reshape(-1, 5) * box_scale)
