"""Datasets of augmented training samples. A sample is a pure function of the seed and its key, in any process."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray
from torch.utils.data import Dataset

from skyablate.config.schema import AugmentSettings, CropSettings
from skyablate.data.image_cache import ResizedImageCache
from skyablate.data.labels import repair_boxes
from skyablate.data.transforms import Sample, TransformPipeline, build_mosaic, clip_and_filter_boxes
from skyablate.records import PADDING_GRAY, Pixels, Record, Split
from skyablate.structures import Targets

# An object spans at most this fraction of its patch's side, unless the patch is the whole sample.
MAX_OBJECT_FRACTION = 0.8
# The class of an object with a smaller visible fraction is ambiguous, so its box is dropped.
MIN_CROP_VISIBILITY = 0.3


class MosaicDataset(Dataset[Sample]):
    """Square samples of `image_size` pixels, keyed by (epoch, sample index). Indices wrap around at the image count."""

    def __init__(
        self,
        split: Split,
        images: ResizedImageCache,
        image_size: int,
        augment: AugmentSettings,
        transforms: TransformPipeline,
        epoch_count: int,
        seed: int,
    ) -> None:
        self.images, self.image_size, self.augment, self.seed = images, image_size, augment, seed
        self.mosaic_epoch_count = epoch_count - augment.final_epochs_without_mosaic
        self.boxes = list(map(scale_labels, split.records, images.scale_factors))
        self.transforms = transforms

    def __len__(self) -> int:
        return len(self.images)

    def get_box_sizes(self) -> torch.Tensor:
        """Return the (N, 2) widths and heights of all boxes before augmentation."""
        boxes = torch.from_numpy(np.concatenate(self.boxes))
        return boxes[:, 2:4] - boxes[:, :2]

    def __getitem__(self, key: tuple[int, int]) -> Sample:
        rng = np.random.default_rng([self.seed, *key])
        return self.transforms(self._build_sample(*key, rng), rng)

    def _build_sample(self, epoch: int, sample_index: int, rng: Generator) -> Sample:
        image_indices = [sample_index % len(self)]
        if epoch < self.mosaic_epoch_count and rng.random() < self.augment.mosaic:
            image_indices = rng.permutation([*image_indices, *rng.integers(len(self), size=3)]).tolist()
        tiles = [Sample(self.images[index], self.boxes[index]) for index in image_indices]
        return build_mosaic(tiles, self.image_size, self.augment.scale, self.augment.translate, rng)


class CropDataset(MosaicDataset):
    """Samples made of square patches, each cropped around an object of some image.

    The cost of a step does not depend on the image size, and little of it is spent on background. A small object gets
    a small patch and a large one up to the whole sample, so samples have one shape and objects are not truncated. An
    epoch has as many pixels as the images. Of `augment`, only `scale` and `transforms` apply.
    """

    def __init__(self, *args: Any, crops: CropSettings) -> None:
        super().__init__(*args)
        self.crops = crops
        boxes = np.concatenate(self.boxes)
        image_indices = np.repeat(np.arange(len(self.boxes)), [len(image_boxes) for image_boxes in self.boxes])
        longer_sides, labels = (boxes[:, 2:4] - boxes[:, :2]).max(axis=1), boxes[:, 4].astype(int)
        # In ascending order of size, the objects that fit into a patch are a prefix.
        order = np.argsort(longer_sides, kind="stable")
        self._object_boxes, self._object_sizes = boxes[order, :4], longer_sides[order].astype(float)
        self._image_indices = image_indices[order]
        self._cumulative_weights = np.cumsum(np.bincount(labels)[labels[order]] ** -float(crops.rarity))
        self._sample_count = count_crops_per_epoch(self.images.sizes, self.image_size)

    def __len__(self) -> int:
        return self._sample_count

    def _build_sample(self, epoch: int, sample_index: int, rng: Generator) -> Sample:
        image = np.empty((self.image_size, self.image_size, 3), np.uint8)
        fill_patch = self._copy_crop if rng.random() < self.crops.undivided else self._fill_quadtree
        boxes = fill_patch(image, self._sample_object(math.inf, rng), rng)
        return Sample(image, boxes.astype(np.float32))

    def _sample_object(self, max_size: float, rng: Generator) -> int | None:
        """Return the index of an object whose longer side is at most `max_size`, or None for a random location."""
        candidate_count = int(self._object_sizes.searchsorted(max_size, side="right"))
        if not candidate_count or rng.random() >= self.crops.on_objects:
            return None
        return int(self._cumulative_weights.searchsorted(rng.random() * self._cumulative_weights[candidate_count - 1]))

    def _fill_quadtree(self, patch: Pixels, object_index: int | None, rng: Generator) -> NDArray[np.float64]:
        """Fill `patch` like `_copy_crop` or, if the object fits into a quadrant, recursively with three more crops."""
        half, is_odd = divmod(len(patch), 2)
        max_size = MAX_OBJECT_FRACTION * half
        is_too_large = object_index is not None and self._object_sizes[object_index] > max_size
        if is_odd or half < self.crops.patch or is_too_large:
            return self._copy_crop(patch, object_index, rng)
        boxes, object_quadrant = [], rng.integers(4)
        for quadrant, (left, top) in enumerate([(0, 0), (half, 0), (0, half), (half, half)]):
            index = object_index if quadrant == object_quadrant else self._sample_object(max_size, rng)
            quadrant_boxes = self._fill_quadtree(patch[top : top + half, left : left + half], index, rng)
            boxes.append(quadrant_boxes + np.array([left, top, left, top, 0]))
        return np.concatenate(boxes)

    def _copy_crop(self, patch: Pixels, object_index: int | None, rng: Generator) -> NDArray[np.float64]:
        """Fill `patch` with a randomly zoomed crop around the object. Return the (N, 5) boxes in patch coordinates."""
        size, zoom = len(patch), (1 + self.augment.scale) ** rng.uniform(-1, 1)
        image_index = int(rng.integers(len(self.images)) if object_index is None else self._image_indices[object_index])
        max_origin = self.images.sizes[image_index] * zoom - size
        if object_index is None:
            origin = max_origin * rng.random(2)
        else:
            # Sample among the crops that contain the object, and then maximize the overlap with the image.
            top_left, bottom_right = self._object_boxes[object_index].reshape(2, 2) * zoom
            origin = top_left + (bottom_right - size - top_left) * rng.random(2)
            origin = np.minimum(np.maximum(origin, np.minimum(max_origin, 0)), np.maximum(max_origin, 0))
        origin = origin.round()
        # OpenCV's coordinates start at the center of the first pixel, and box coordinates at its corner.
        dx, dy = (zoom - 1) / 2 - origin
        matrix = np.array([[zoom, 0, dx], [0, zoom, dy]])
        patch[:] = cv2.warpAffine(self.images[image_index], matrix, (size, size), borderValue=(PADDING_GRAY,) * 3)
        boxes = self.boxes[image_index] * [zoom, zoom, zoom, zoom, 1] - [*origin, *origin, 0]
        return clip_and_filter_boxes(boxes, size, MIN_CROP_VISIBILITY)


def count_crops_per_epoch(image_sizes: ArrayLike, crop_size: int) -> int:
    """Return the number of square crops that have as many pixels as images of `image_sizes` (N, 2)."""
    return math.ceil(np.asarray(image_sizes).prod(axis=1).sum() / crop_size**2)


def scale_labels(record: Record, scale_factors: NDArray[np.float64]) -> NDArray[np.float32]:
    """Return the repaired boxes of `record`, scaled by the x and y `scale_factors`, as (N, 5): xyxy and the label."""
    boxes, labels, _ = repair_boxes(record)
    return np.column_stack([boxes * np.tile(scale_factors, 2), labels]).astype(np.float32)


def collate_targets(boxes_by_image: Sequence[NDArray[np.float32]]) -> Targets:
    """Concatenate each image's (N, 5) rows of xyxy and label."""
    rows = np.concatenate(boxes_by_image)
    image_indices = np.repeat(np.arange(len(boxes_by_image)), [len(boxes) for boxes in boxes_by_image])
    return Targets(*map(torch.from_numpy, (rows[:, :4].copy(), rows[:, 4].astype(np.int64), image_indices)))
