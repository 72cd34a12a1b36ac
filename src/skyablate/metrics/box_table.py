"""All boxes of a split in flat arrays, so that scoring needs no loop over images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from skyablate.errors import SkyablateError
from skyablate.records import EVERY_CLASS, Boxes, Detections, Labels, Record, Split

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class BoxTable:
    """Ground truth or detections, sorted by image. Boxes are xywh, the format that defines both protocols."""

    image_indices: Indices  # (n,), into the split's records, ascending
    xywh: Floats  # (n, 4)
    labels: Labels  # (n,)
    scores: Floats  # (n,), 1 for ground truth
    crowds: "BoxTable | None" = None  # crowd regions; only the ground truth of a whole split has them

    @classmethod
    def from_ground_truth(cls, split: Split) -> Self:
        objects = [Detections(record.boxes, np.ones(len(record.labels)), record.labels) for record in split.records]
        if all(record.crowd_labels is None for record in split.records):
            return cls._from_images(objects)
        crowds = [_list_crowds(record, len(split.classes)) for record in split.records]
        return replace(cls._from_images(objects), crowds=cls._from_images(crowds))

    @classmethod
    def from_detections(cls, split: Split, detections: Sequence[Detections]) -> Self:
        """Validate and concatenate `detections`, which has one entry per record of `split`, in the same order."""
        if len(detections) != len(split.records):
            raise SkyablateError(
                f"Got detections for {len(detections)} images, but the split '{split.name}' has {len(split.records)}."
            )
        table = cls._from_images(detections)
        for is_invalid, problem in (
            (~np.isfinite(table.xywh), "a box that is not finite"),
            (~np.isfinite(table.scores), "a score that is not finite"),
            (table.xywh[:, 2:] < 0, "a box of negative width or height"),
            ((table.labels < 0) | (table.labels >= len(split.classes)), f"a label outside [0, {len(split.classes)})"),
        ):
            if is_invalid.any():
                image = split.records[table.image_indices[is_invalid.nonzero()[0][0]]].image
                raise SkyablateError(f"A detection in {image.path} has {problem}.")
        return table

    @classmethod
    def _from_images(cls, per_image: Sequence[Detections]) -> Self:
        return cls(
            image_indices=np.repeat(np.arange(len(per_image)), [len(entry.labels) for entry in per_image]),
            xywh=to_xywh(np.concatenate([entry.boxes for entry in per_image], dtype=np.float64)),
            labels=np.concatenate([entry.labels for entry in per_image], dtype=np.int64),
            scores=np.concatenate([entry.scores for entry in per_image], dtype=np.float64),
        )

    def __len__(self) -> int:
        return len(self.image_indices)

    def select_rows(self, mask: Mask) -> Self:
        return type(self)(self.image_indices[mask], self.xywh[mask], self.labels[mask], self.scores[mask])

    def select_first_per_image(self, max_count: int) -> Self:
        return self.select_rows(self._compute_indices_in_image() < max_count)

    def select_top_per_image(self, max_count: int) -> Self:
        """Keep the `max_count` highest scores of each image, across classes. Ties go to the earlier row."""
        indices = self._compute_indices_in_image()
        if indices.max(initial=0) < max_count:
            return self
        mask = np.empty(len(self), dtype=bool)
        mask[np.lexsort((-self.scores, self.image_indices))] = indices < max_count
        return self.select_rows(mask)

    def _compute_indices_in_image(self) -> Indices:
        counts = np.bincount(self.image_indices)
        return np.arange(len(self)) - (np.cumsum(counts) - counts)[self.image_indices]


def to_xywh(boxes: Boxes) -> Floats:
    """Convert (n, 4) xyxy boxes to xywh, and round the sizes to nine decimals to recover the values in the file.

    `(x + w) - x` can differ from `w` in its last bit. That is enough to round 12.5 down in the official protocol,
    or to move a 32x32 object out of COCO's medium range.
    """
    return np.concatenate([boxes[:, :2], (boxes[:, 2:] - boxes[:, :2]).round(9)], axis=1)


def _list_crowds(record: Record, num_classes: int) -> Detections:
    """Return the crowd regions of `record`, repeating an EVERY_CLASS region once per class."""
    crowd_labels = (np.empty(0, np.int64) if record.crowd_labels is None else record.crowd_labels)[:, None]
    region_indices, labels = ((crowd_labels == np.arange(num_classes)) | (crowd_labels == EVERY_CLASS)).nonzero()
    return Detections(record.ignored_regions[region_indices], np.ones(len(labels)), labels)
