"""The classes, positions and sizes of a split's boxes, as the label-distribution figure shows them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from skyablate.records import Labels, Split

SIZE_LIMITS = (32, 96)  # of sqrt(box area), in original pixels: where COCO's small and medium objects end


@dataclass(frozen=True)
class LabelDistribution:
    split_name: str
    image_count: int
    classes: tuple[str, ...]
    labels: Labels  # (n,)
    centers: NDArray[np.float64]  # (n, 2), x and y as fractions of the image's width and height
    sides: NDArray[np.float64]  # (n, 2), width and height in original pixels

    @property
    def size_counts(self) -> list[int]:
        """The numbers of small, medium and large boxes. A box exactly at a limit is in the smaller range."""
        ranges = np.searchsorted(np.square(SIZE_LIMITS), self.sides.prod(axis=1).round(6))
        return list(np.bincount(ranges, minlength=len(SIZE_LIMITS) + 1).tolist())


def compute_label_distribution(split: Split) -> LabelDistribution:
    boxes = np.concatenate([record.boxes for record in split.records])
    labels = np.concatenate([record.labels for record in split.records])
    image_sizes = np.repeat(split.image_sizes, [len(record.boxes) for record in split.records], axis=0)
    centers, sides = (boxes[:, :2] + boxes[:, 2:]) / 2 / image_sizes, boxes[:, 2:] - boxes[:, :2]
    return LabelDistribution(split.name, len(split.records), split.classes, labels, centers, sides)


def select_frequent_classes(labels: Labels, max_count: int) -> Labels:
    """Return, ascending, the at most `max_count` classes that occur most often in `labels` (n,)."""
    classes, counts = np.unique(labels, return_counts=True)
    return np.sort(classes[np.argsort(-counts, kind="stable")[:max_count]])
