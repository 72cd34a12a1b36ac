"""Mask crowds, difficult objects and don't-care regions in training images.

Without a label they would be learned as background. They are filled with the padding value, which never contains an
object, in a cached copy of the image, so that no dataset, assigner or loss needs to handle them.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import repeat
from pathlib import Path

import numpy as np
from PIL import Image

from skyablate.config.schema import RasterSettings
from skyablate.data.images import describe_conversion, describe_images
from skyablate.records import PADDING_GRAY, Boxes, Pixels, Record, Split
from skyablate.utils.files import atomic_write, get_cache_directory
from skyablate.utils.processes import count_decoding_threads

# The fraction of a labeled object's size that stays unmasked around it. A mask edge along its box would leak the box.
OBJECT_MARGIN = 0.25


def mask_crowds(split: Split, raster: RasterSettings) -> Split:
    """Return `split` with each image that has crowds replaced by a masked copy in the cache."""
    crowd_records = {index: record for index, record in enumerate(split.records) if record.crowd_labels is not None}
    if not crowd_records:
        return split
    with ThreadPoolExecutor(count_decoding_threads()) as pool:
        masked_files = describe_images(list(pool.map(_cache_masked_image, crowd_records.values(), repeat(raster))))
    records = list(split.records)
    for (index, record), masked_file in zip(crowd_records.items(), masked_files, strict=True):
        records[index] = replace(record, image=masked_file, long_name=record.name)
    return replace(split, records=tuple(records))


def _mask_image(image: Pixels, record: Record) -> Pixels:
    """Return a copy of `image` (H, W, 3) with `record.ignored_regions` filled, except around `record.boxes`."""
    masked_image = image.copy()
    for region in _to_slices(record.ignored_regions, image.shape):
        masked_image[region] = PADDING_GRAY
    margins = OBJECT_MARGIN * (record.boxes[:, 2:] - record.boxes[:, :2])
    for region in _to_slices(record.boxes + np.hstack([-margins, margins]), image.shape):
        masked_image[region] = image[region]
    return masked_image


def _to_slices(boxes: Boxes, image_shape: tuple[int, ...]) -> list[tuple[slice, slice]]:
    edges = np.hstack([np.floor(boxes[:, :2]), np.ceil(boxes[:, 2:])]).clip(0, max(image_shape)).astype(int)
    return [(slice(top, bottom), slice(left, right)) for left, top, right, bottom in edges.tolist()]


def _cache_masked_image(record: Record, raster: RasterSettings) -> Path:
    conversion = describe_conversion([record.image], raster)
    header = f"{record.image.digest}{conversion} {PADDING_GRAY} {OBJECT_MARGIN} {len(record.boxes)}".encode()
    cache_key = hashlib.sha256(header + record.boxes.tobytes() + record.ignored_regions.tobytes()).hexdigest()[:32]
    is_jpeg = record.image.path.suffix.lower() in (".jpg", ".jpeg")
    path = get_cache_directory() / "blanked" / f"{cache_key}.{'jpg' if is_jpeg else 'png'}"
    if not path.is_file():
        # Imported lazily, so that planning does not import OpenCV once the copies exist.
        from skyablate.data.decoding import decode_image

        masked_image = Image.fromarray(_mask_image(decode_image(record.image.path, raster), record))
        with atomic_write(path) as temporary_path:
            masked_image.save(temporary_path, quality=98, subsampling=0, compress_level=1)
    return path
