"""Labeled images and detections: the output of every reader and the input of every metric.

Boxes are xyxy, in pixels of the original, upright image. This module imports no torch, so that planning and
scoring start quickly.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Boxes = NDArray[np.float64]
Labels = NDArray[np.int64]
Pixels = NDArray[np.uint8]
CocoId = int | str

EVERY_CLASS = -1  # the label of a class-agnostic crowd
PADDING_GRAY = 114  # the pixel value of padding and masked regions


@dataclass(frozen=True)
class ImageFile:
    """An image on disk. `digest` is a hash of its bytes; the size is that of the upright image."""

    path: Path
    width: int
    height: int
    digest: str
    raster_keys: str | None = None  # the keys of `raster` that affect its pixels, separated by spaces; None is unknown

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height


@dataclass(frozen=True)
class Record:
    """One image with its unmodified annotations, since scores must not depend on `repair_boxes`."""

    image: ImageFile
    boxes: Boxes  # (N, 4)
    labels: Labels  # (N,), indices into the split's classes
    ignored_regions: Boxes  # (K, 4)
    # (K,): marks each ignored region as a COCO crowd of that class or of EVERY_CLASS. Difficult objects and
    # don't-care regions are crowds too. With None, only the official VisDrone protocol uses the regions.
    crowd_labels: Labels | None = None
    areas: NDArray[np.float64] | None = None  # (N,), the segmentation areas, if a COCO file has them
    coco_id: CocoId | None = None
    long_name: str | None = None  # replaces the file's stem where that is not unique in the split
    flipped_count: int = 0  # the boxes that the labels give from another corner than the top left

    @property
    def name(self) -> str:
        return self.long_name or self.image.path.stem


@dataclass(frozen=True)
class Split:
    """The train, val or test split of a dataset, in a fixed order."""

    name: str
    classes: tuple[str, ...]
    records: tuple[Record, ...]
    is_visdrone: bool = False  # whether the official VisDrone protocol applies
    coco_categories: Mapping[CocoId, str] | None = (
        None  # the class names by category id, if the labels came from a COCO file
    )
    notes: tuple[str, ...] = ()  # the reader's notices for the user

    @property
    def image_sizes(self) -> list[tuple[int, int]]:
        return [record.image.size for record in self.records]

    @property
    def has_boxes(self) -> bool:
        return any(len(record.boxes) for record in self.records)


@dataclass(frozen=True)
class Detections:
    """A detector's output for one image."""

    boxes: Boxes  # (N, 4)
    scores: NDArray[np.float64]  # (N,)
    labels: Labels  # (N,)
