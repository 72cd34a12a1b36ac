"""Turn decoded images into network inputs: preprocess, resize, and pad to the stride. Sizes are (width, height)."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from skyablate.config.instantiate import instantiate_partial
from skyablate.config.schema import TYPICAL_IMAGE_SIZE, Settings
from skyablate.config.user_code import collect_user_modules, hash_modules, iterate_targets
from skyablate.records import PADDING_GRAY, Pixels

# Part of the image cache's key. Increment it with any change that alters the output of `Preprocessor`.
PREPROCESSOR_REVISION = 2


class Preprocessor:
    """Applies the `preprocess` option at the original size, and then resizes, for training and inference alike.

    The option's `_target_` builds a callable that takes a uint8 RGB image (H, W, 3) and returns one of the same shape.
    """

    def __init__(self, settings: Settings) -> None:
        self.longer_side, self.raster = settings.input_size, settings.raster
        # The default side of a tile. It is resized by `budget.shrink` alone, so objects keep their pixels.
        self.tile_size = max(TYPICAL_IMAGE_SIZE) if settings.resolution == "native" else settings.resolution
        self.preprocess = instantiate_partial("preprocess", settings.preprocess)() if settings.preprocess else None
        key_parts: list[object] = [PREPROCESSOR_REVISION, self.longer_side, settings.preprocess]
        if settings.preprocess:  # an edit to its code must invalidate the cached images
            key_parts += [settings.revision, hash_modules(collect_user_modules(iterate_targets(settings.preprocess)))]
        self.cache_key = json.dumps(key_parts, sort_keys=True)

    def compute_output_size(self, width: int, height: int) -> tuple[int, int]:
        if self.longer_side == "native":
            return width, height
        scale = self.longer_side / max(width, height)
        return max(round(width * scale), 1), max(round(height * scale), 1)

    def __call__(self, image: Pixels) -> Pixels:
        height, width = image.shape[:2]
        if self.preprocess:
            image = self.preprocess(image)
        if self.longer_side in ("native", max(width, height)):
            return image
        # Area averaging preserves objects of a few pixels, which bilinear downsampling can skip.
        interpolation = cv2.INTER_AREA if self.longer_side < max(width, height) else cv2.INTER_LINEAR
        return np.asarray(cv2.resize(image, self.compute_output_size(width, height), interpolation=interpolation))


def pad_to_stride(length: int, stride: int) -> int:
    return math.ceil(length / stride) * stride


def compute_margins(size: Sequence[int], stride: int) -> tuple[int, int]:
    """Return the left and top padding of an image of `size`."""
    left, top = ((pad_to_stride(length, stride) - length) // 2 for length in size)
    return left, top


def pad_images(images: Sequence[Pixels], stride: int) -> Pixels:
    """Center and stack `images`, which must have one padded shape, as (B, H, W, 3)."""
    shape = [pad_to_stride(length, stride) for length in images[0].shape[:2]]
    batch = np.full((len(images), *shape, 3), PADDING_GRAY, np.uint8)
    for padded_image, image in zip(batch, images, strict=True):
        left, top = compute_margins(image.shape[1::-1], stride)
        padded_image[top : top + image.shape[0], left : left + image.shape[1]] = image
    return batch


def group_by_padded_shape(sizes: Sequence[Sequence[int]], stride: int, batch_size: int) -> Iterator[list[int]]:
    """Yield batches of indices into `sizes`. A batch has one padded shape, so no image affects another's detections."""
    indices_by_shape = defaultdict(list)
    for index, size in enumerate(sizes):
        indices_by_shape[tuple(pad_to_stride(length, stride) for length in size)].append(index)
    for indices in indices_by_shape.values():
        for start in range(0, len(indices), batch_size):
            yield indices[start : start + batch_size]
