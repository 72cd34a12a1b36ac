"""Compute a dataset's statistics, and detect corrupt images and leakage between splits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np

from skyablate.config.schema import RasterSettings
from skyablate.data.decoding import is_decodable
from skyablate.data.label_distribution import SIZE_LIMITS
from skyablate.data.labels import count_repairs
from skyablate.data.sequences import get_source_name
from skyablate.data.transforms import MIN_BOX_SIDE
from skyablate.errors import SkyablateError
from skyablate.records import Split
from skyablate.utils.processes import count_decoding_threads
from skyablate.utils.progress import Reporter

SIZE_BIN_EDGES = (8, 16, *SIZE_LIMITS)  # of sqrt(box area), in original pixels
_PERCENTILES = (5, 25, 50, 75, 95)
_CHUNK_SIZE = 256


def compute_dataset_statistics(
    splits: Mapping[str, Split], resolutions: Sequence[int], min_match_size: tuple[float, float]
) -> dict[str, Any]:
    """Return JSON-serializable statistics. Box sizes are those of the first split.

    A box matches no anchor unless it exceeds `min_match_size` (width, height) in both dimensions.
    """
    first_split = next(iter(splits.values()))
    sides = np.concatenate([record.boxes[:, 2:] - record.boxes[:, :2] for record in first_split.records])
    box_counts = [len(record.boxes) for record in first_split.records]
    relative_sides = sides / np.repeat(np.max(first_split.image_sizes, axis=1), box_counts)[:, None]
    thresholds = {"to_match": np.maximum(min_match_size, MIN_BOX_SIDE), "to_train_on": MIN_BOX_SIDE}
    return {
        "classes": list(first_split.classes),
        "splits": {name: _summarize_split(split) for name, split in splits.items()},
        "sizes": _summarize_box_sizes(np.sqrt(sides.prod(axis=1).round(6))),
        "too_small": {
            str(resolution): {
                key: float((relative_sides * resolution <= threshold).any(axis=1).mean()) if len(sides) else None
                for key, threshold in thresholds.items()
            }
            for resolution in resolutions
        },
        "in_two_splits": _find_cross_split_duplicates(splits),
        "notes": list(dict.fromkeys(note for split in splits.values() for note in split.notes)),
    }


def verify_images(splits: Mapping[str, Split], raster: RasterSettings, reporter: Reporter) -> None:
    """Decode every image and raise if any fails, because a header does not show that a file is truncated."""
    paths = list(dict.fromkeys(record.image.path for split in splits.values() for record in split.records))
    corrupt = []
    with ThreadPoolExecutor(count_decoding_threads()) as pool:
        for start in range(0, len(paths), _CHUNK_SIZE):  # so that Ctrl-C waits for one chunk only
            chunk = paths[start : start + _CHUNK_SIZE]
            results = pool.map(lambda path: is_decodable(path, raster), chunk)
            corrupt += [path for path, is_ok in zip(chunk, results, strict=True) if not is_ok]
            reporter.report_progress("Decoding images", start + len(chunk), len(paths))
    if corrupt:
        lines = "".join(f"\n  {path}" for path in corrupt[:20]) + ("\n  ..." if corrupt[20:] else "")
        raise SkyablateError(
            f"{len(corrupt):,} of {len(paths):,} images are truncated or corrupt. Copy or download them again:{lines}"
        )


def _summarize_split(split: Split) -> dict[str, Any]:
    per_class = np.bincount(np.concatenate([record.labels for record in split.records]), minlength=len(split.classes))
    image_sizes = sorted(split.image_sizes, key=lambda size: size[0] * size[1])
    return {
        "images": len(split.records),
        "boxes": int(per_class.sum()),
        "background_images": sum(not len(record.boxes) for record in split.records),
        "ignored_regions": sum(len(record.ignored_regions) for record in split.records),
        "most_boxes_in_an_image": max(len(record.boxes) for record in split.records),
        "smallest_image": image_sizes[0],
        "largest_image": image_sizes[-1],
        "boxes_per_class": dict(zip(split.classes, per_class.tolist(), strict=True)),
        "repairs": count_repairs(split),
    }


def _summarize_box_sizes(sizes: np.ndarray) -> dict[str, Any]:
    counts = np.bincount(np.searchsorted(SIZE_BIN_EDGES, sizes), minlength=len(SIZE_BIN_EDGES) + 1)
    bin_names = [*(f"{low}-{high}" for low, high in pairwise((0, *SIZE_BIN_EDGES))), f"{SIZE_BIN_EDGES[-1]}+"]
    percentiles = np.percentile(sizes, _PERCENTILES).tolist() if len(sizes) else [None] * len(_PERCENTILES)
    return {
        "boxes": dict(zip(bin_names, counts.tolist(), strict=True)),
        "percentiles": dict(zip(map(str, _PERCENTILES), percentiles, strict=True)),
    }


def _find_cross_split_duplicates(splits: Mapping[str, Split]) -> list[dict[str, Any]]:
    """Group the images in different splits that have identical bytes or are Roboflow's copies of one source."""
    groups: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, split in splits.items():
        for record in split.records:
            groups["same content", record.image.digest][name].append(str(record.image.path))
            if (source_name := get_source_name(record)) != record.name:
                groups["same source name", source_name][name].append(str(record.image.path))
    duplicates: dict[str, dict[str, Any]] = {}
    for (reason, _), images in groups.items():
        if len(images) > 1:
            duplicates.setdefault(repr(images), {"reason": reason, "images": dict(images)})
    return list(duplicates.values())
