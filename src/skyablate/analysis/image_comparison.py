"""Compare the detections of several rows on one image, and select the images on which two rows disagree most."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from skyablate.config.schema import RasterSettings
from skyablate.metrics.box_table import BoxTable, Floats, Indices
from skyablate.metrics.error_analysis import MatchPartition, find_matches
from skyablate.metrics.matching import UNMATCHED
from skyablate.ops.boxes import to_xyxy
from skyablate.records import Boxes, ImageFile, Record, Split

MAX_DISAGREEMENT_COUNT = 3
ZOOM_DIVISORS = (3, 4)  # of the image's width and height
MAX_ZOOM_POINTS = 2000  # the search for the densest window takes memory quadratic in the number of points

Region = tuple[int, int, int, int]  # xyxy


@dataclass(frozen=True)
class RunMatches:
    """One run's matches on the whole split, and the conversion under which it saw the images."""

    seed: int
    partition: MatchPartition
    raster: RasterSettings


@dataclass(frozen=True)
class ImageMatches:
    """One run's boxes on one image. Each array is (n, 4), xyxy in original pixels."""

    true_positives: Boxes
    false_negatives: Boxes
    false_positives: Boxes
    seed: int
    raster: RasterSettings


@dataclass(frozen=True)
class ImageComparison:
    record: Record
    rows: dict[str, ImageMatches]  # by row name
    zoom: Region  # inside the image
    # The objects and false positives that only the first row or only another row has, summed over the other rows.
    disagreement_count: int


def find_disagreements(split: Split, runs: Mapping[str, RunMatches]) -> tuple[ImageComparison, ...]:
    """Return the images on which `runs`, by row name, differ from the first of them, by descending count."""
    image_indices, centers = _locate_disagreements(runs)
    counts = np.bincount(image_indices)
    indices = [index for index in np.argsort(-counts, kind="stable")[:MAX_DISAGREEMENT_COUNT] if counts[index]]
    return tuple(_compare_image(split, runs, index, centers[image_indices == index]) for index in indices)


def compare_images(split: Split, runs: Mapping[str, RunMatches], indices: Sequence[int]) -> tuple[ImageComparison, ...]:
    """Return the boxes of `runs`, by row name, on the images `indices` of `split`."""
    if not indices:
        return ()
    image_indices, centers = _locate_disagreements(runs)
    return tuple(_compare_image(split, runs, index, centers[image_indices == index]) for index in indices)


def _locate_disagreements(runs: Mapping[str, RunMatches]) -> tuple[Indices, Floats]:
    """Return the image indices (n,) and centers (n, 2) of the boxes in which a run differs from the first one."""
    first, *others = (run.partition for run in runs.values())
    tables: list[BoxTable] = []
    for other in others or [first]:
        matches = find_matches(first.false_positives, other.false_positives)
        tables += [
            first.ground_truth.select_rows(first.is_detected != other.is_detected),
            first.false_positives.select_rows(~np.isin(np.arange(len(first.false_positives)), matches)),
            other.false_positives.select_rows(matches == UNMATCHED),
        ]
    xywh = np.concatenate([table.xywh for table in tables])
    return np.concatenate([table.image_indices for table in tables]), xywh[:, :2] + xywh[:, 2:] / 2


def _compare_image(split: Split, runs: Mapping[str, RunMatches], index: int, centers: Floats) -> ImageComparison:
    """Zoom in on the disagreements at `centers` (n, 2), or else on the objects, or else on the image's center."""
    record = split.records[index]
    candidates = centers, (record.boxes[:, :2] + record.boxes[:, 2:]) / 2, np.array([record.image.size]) / 2
    zoom = _find_densest_window(next(points for points in candidates if len(points)), record.image)
    rows = {}
    for name, run in runs.items():
        tables = run.partition.true_positives, run.partition.false_negatives, run.partition.false_positives
        found, missed, false = (to_xyxy(table.xywh[table.image_indices == index]) for table in tables)
        rows[name] = ImageMatches(found, missed, false, run.seed, run.raster)
    return ImageComparison(record, rows, zoom, len(centers))


def _find_densest_window(points: Floats, image: ImageFile) -> Region:
    """Find the window around one of `points` (n, 2) that contains the most points, and center it on those points."""
    points, image_size = points[:: 1 + len(points) // MAX_ZOOM_POINTS], np.array(image.size)
    size = (image_size // ZOOM_DIVISORS).clip(min=1)
    is_inside = (np.abs(points[:, None] - points) <= size / 2).all(axis=2)
    cluster = points[is_inside[is_inside.sum(axis=1).argmax()]]
    corner = (cluster.min(axis=0) + cluster.max(axis=0) - size) / 2
    left, top = corner.round().clip(0, image_size - size).astype(int).tolist()
    return left, top, left + int(size[0]), top + int(size[1])
