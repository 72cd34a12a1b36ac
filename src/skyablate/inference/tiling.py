"""Detect objects in overlapping tiles of a large image."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import cv2
import numpy as np

from skyablate.data.preprocessing import Preprocessor
from skyablate.errors import SkyablateError
from skyablate.inference.backends.base import InferenceBackend
from skyablate.inference.tile_merging import merge_tiles, select_detections
from skyablate.records import Detections, Labels, Pixels
from skyablate.utils.prefetch import map_with_prefetch
from skyablate.utils.progress import Reporter

MIN_TILE_SIZE, MAX_OVERLAP, MAX_TILES, TILE_BATCH_SIZE = 64, 0.5, 2_000_000, 8
NO_DETECTIONS = Detections(np.empty((0, 4)), np.empty(0), np.empty(0, np.int64))

# The RGB pixels (height, width, 3), and a mask (height, width) that is False for nodata, if there can be any.
Tile = tuple[Pixels, np.ndarray | None]


@dataclass(frozen=True)
class Tiling:
    size: int  # the side of a tile, in pixels of the original image
    overlap: float = 0.2  # the minimum overlap of adjacent tiles, as a fraction of `size`

    def __post_init__(self) -> None:
        if self.size < MIN_TILE_SIZE:
            raise SkyablateError(f"The tile size must be at least {MIN_TILE_SIZE} px, not {self.size}.")
        if not 0.05 <= self.overlap <= MAX_OVERLAP:
            raise SkyablateError(f"The tile overlap must be from 0.05 to {MAX_OVERLAP}, not {self.overlap}.")

    def __str__(self) -> str:
        return f"TILED: {self.size} px tiles that overlap by {self.overlap:.0%}"

    def compute_windows(self, width: int, height: int) -> Labels:
        """Return evenly spaced xyxy windows (tiles, 4) of equal size that cover the image."""
        columns, rows = self._compute_spans(width), self._compute_spans(height)
        if len(columns) * len(rows) > MAX_TILES:
            raise SkyablateError(f"{width}x{height} px needs over {MAX_TILES:,} tiles of {self.size} px. Raise --tile.")
        return np.array([(left, top, right, bottom) for top, bottom in rows for left, right in columns])

    def _compute_spans(self, length: int) -> list[tuple[int, int]]:
        last_start = max(length - self.size, 0)
        step_count = math.ceil(last_start / math.floor(self.size * (1 - self.overlap)))
        starts = np.linspace(0, last_start, step_count + 1).round().astype(int)
        return [(start, min(start + self.size, length)) for start in starts]


def detect_in_tiles(
    backend: InferenceBackend,
    preprocessor: Preprocessor,
    image: Pixels,
    tiling: Tiling,
    reporter: Reporter | None = None,
    num_workers: int = 0,
) -> Detections:
    """Run `backend` on each tile of `image` and on the full image, all preprocessed alike, and merge the results."""

    def crop_tile(left: int, top: int, right: int, bottom: int) -> Tile:
        return image[top:bottom, left:right], None

    size = image.shape[1], image.shape[0]
    windows = tiling.compute_windows(*size)
    per_tile = detect_in_windows(backend, preprocessor, windows, crop_tile, reporter or Reporter(), num_workers)
    full_image = detect_in_full_image(backend, preprocessor, image, size, tiling)
    return merge_tiles(windows, per_tile, full_image, backend.scoring.nms_iou)


def detect_in_windows(
    backend: InferenceBackend,
    preprocessor: Preprocessor,
    windows: Labels,
    read_tile: Callable[[int, int, int, int], Tile | None],
    reporter: Reporter,
    num_workers: int,
) -> list[Detections]:
    """Return the detections of each of `windows`, in tile coordinates. `read_tile` returns None to skip a window.

    One thread reads the tiles in order, and `num_workers` threads run `backend`. With 0, the caller does both.
    """

    def read_tiles() -> Iterator[tuple[int, Tile]]:
        for index, window in enumerate(windows):
            if tile := read_tile(*window.tolist()):
                yield index, tile

    def detect_batch(batch: list[tuple[int, Tile]]) -> dict[int, Detections]:
        results = backend([preprocessor(pixels) for _, (pixels, _) in batch], [tile_size] * len(batch))
        return {
            index: drop_nodata_boxes(item, mask, tile_size)
            for (index, (_, mask)), item in zip(batch, results, strict=True)
        }

    tile_size, tiles = tuple(windows[0, 2:].tolist()), read_tiles()
    batches = iter(lambda: list(islice(tiles, TILE_BATCH_SIZE if backend.prefers_batches else 1)), [])
    results = (
        map_with_prefetch(detect_batch, batches, num_workers)
        if num_workers
        else (detect_batch(batch) for batch in batches)
    )
    per_tile = [NO_DETECTIONS] * len(windows)
    with closing(results):
        for by_index in results:
            for index, detections in by_index.items():
                per_tile[index] = detections
            reporter.report_progress("Predicting tiles", max(by_index) + 1, len(windows))
    return per_tile


def detect_in_full_image(
    backend: InferenceBackend, preprocessor: Preprocessor, image: Pixels, size: tuple[int, int], tiling: Tiling
) -> Detections:
    """Run `backend` on `image`, which may be a reduced copy. The boxes are in pixels of the original `size`."""
    # With `resolution=native`, the full image would be the oversized input that tiling avoids.
    if preprocessor.longer_side == "native":
        reduced_size = [max(round(side * tiling.size / max(size)), 1) for side in size]
        image = np.asarray(cv2.resize(image, reduced_size, interpolation=cv2.INTER_AREA))
    return backend([preprocessor(image)], [size])[0]


def drop_nodata_boxes(detections: Detections, is_valid: np.ndarray | None, size: tuple[int, int]) -> Detections:
    """Keep the boxes that contain a valid pixel. The mask `is_valid` covers an image of `size`, at any resolution."""
    if is_valid is None or is_valid.all():
        return detections
    boxes = detections.boxes * np.tile(np.divide(is_valid.shape[::-1], size), 2)
    edges = np.hstack([np.floor(boxes[:, :2]), np.ceil(boxes[:, 2:])]).astype(int).tolist()
    has_data = [is_valid[top:bottom, left:right].any() for left, top, right, bottom in edges]
    return select_detections(detections, np.array(has_data, bool))
