"""Tiled prediction of an image file. A TIFF is read by windows, so an orthomosaic need not fit in memory.

The modules that load GDAL are imported lazily, because other formats do not need them.
"""

from pathlib import Path
from typing import NamedTuple

from skyablate.data.decoding import decode_image
from skyablate.data.images import MAX_PIXELS, is_tiff, read_upright_size, require_pixel_limit
from skyablate.data.preprocessing import Preprocessor
from skyablate.data.sidecars import can_have_georeferencing
from skyablate.errors import SkyablateError
from skyablate.inference.backends.base import InferenceBackend
from skyablate.inference.tile_merging import drop_empty_boxes, merge_tiles
from skyablate.inference.tiling import (
    NO_DETECTIONS,
    Tiling,
    detect_in_full_image,
    detect_in_tiles,
    detect_in_windows,
    drop_nodata_boxes,
)
from skyablate.records import Detections, Pixels
from skyablate.utils.progress import Reporter

MAX_RASTER_PIXELS, MAX_RASTER_SIDE = 100 * 10**9, 1_000_000  # 90 square kilometers at 3 cm per pixel
# Downscaling a drone image by more than this factor removes most of its objects.
MAX_DOWNSCALE_FACTOR = 5
# The limits of a camera frame, like those that the model saw whole in training: 4K video, and a photograph of 50
# million pixels with an aspect ratio from 4:3 to 17:9.
MAX_VIDEO_FRAME_SIDE, MAX_FRAME_SIDE, MIN_FRAME_ASPECT, MAX_FRAME_ASPECT = 4096, 8192, 1.3, 1.9
PREVIEW_SIDE = 4096  # for a TIFF with a side above MAX_FRAME_SIDE


class TiledPrediction(NamedTuple):
    detections: Detections  # by descending score, in pixels of the upright image
    size: tuple[int, int]  # the upright image's width and height
    preview: Pixels | None  # the RGB image, which is reduced if it is a large TIFF


def select_tiling(path: Path, tiling: Tiling | None, preprocessor: Preprocessor) -> Tiling | None:
    """Return the tiling for the image file `path`, or None to predict it whole. Raise if it exceeds a size limit.

    Without a `tiling`, an image is tiled if it is far larger than the model's input and is not a camera frame.
    """
    size = width, height = read_upright_size(path)
    if not is_tiff(path):
        require_pixel_limit(path, size)
    elif width * height > MAX_RASTER_PIXELS or max(size) > MAX_RASTER_SIDE:
        raise SkyablateError(
            f"{path} has {width}x{height} px. The limits for a raster are {MAX_RASTER_PIXELS // 10**9} billion pixels "
            f"and {MAX_RASTER_SIDE:,} px per side. Split it into several files."
        )
    if tiling:
        return tiling if max(size) > tiling.size else None
    if max(size) <= min(MAX_DOWNSCALE_FACTOR * preprocessor.tile_size, 2 * MAX_FRAME_SIDE):
        return None
    return None if _is_camera_frame(path, size) else Tiling(preprocessor.tile_size)


def detect_in_file(
    backend: InferenceBackend,
    preprocessor: Preprocessor,
    path: Path,
    tiling: Tiling,
    reporter: Reporter | None = None,
    num_workers: int = 0,
    needs_preview: bool = True,
) -> TiledPrediction:
    """Detect objects in the tiles of the image file `path`. `num_workers` is that of `detect_in_windows`."""
    reporter = reporter or Reporter()
    result = is_tiff(path) and _detect_in_tiff(
        backend, preprocessor, path, tiling, reporter, num_workers, needs_preview
    )
    if not result:
        image = decode_image(path, preprocessor.raster)
        detections = detect_in_tiles(backend, preprocessor, image, tiling, reporter, num_workers)
        result = TiledPrediction(detections, (image.shape[1], image.shape[0]), image)
    return result._replace(detections=drop_empty_boxes(result.detections))


def _detect_in_tiff(
    backend: InferenceBackend,
    preprocessor: Preprocessor,
    path: Path,
    tiling: Tiling,
    reporter: Reporter,
    num_workers: int,
    needs_preview: bool,
) -> TiledPrediction | None:
    """Return None for a photograph with an orientation tag, which must be decoded whole to be rotated."""
    from skyablate.data.raster_reader import RasterReader
    from skyablate.data.raster_windows import WindowReader
    from skyablate.data.tiff import TiffFile

    with TiffFile(path, read_sidecars=preprocessor.raster.scaling != "legacy") as file:
        if any(file.orientation):
            return None
        size = width, height = file.size
        # In a larger raster, a box from the whole image would cover a field or a town, not an object.
        has_full_image_pass = width * height <= MAX_PIXELS
        scale = PREVIEW_SIDE / max(size) if max(size) > MAX_FRAME_SIDE else 1
        preview_size = max(round(width * scale), 1), max(round(height * scale), 1)
        windows, raster = tiling.compute_windows(*size), RasterReader(file, preprocessor.raster, reporter)
        reader = WindowReader(raster, preview_size if needs_preview or has_full_image_pass else None)
        per_tile = detect_in_windows(backend, preprocessor, windows, reader.read_window, reporter, num_workers)
    full_image, preview = NO_DETECTIONS, reader.preview
    if has_full_image_pass and preview:
        full_image = detect_in_full_image(backend, preprocessor, preview.pixels, size, tiling)
        full_image = drop_nodata_boxes(full_image, preview.is_valid, size)
    detections = merge_tiles(windows, per_tile, full_image, backend.scoring.nms_iou)
    return TiledPrediction(detections, size, preview.pixels if preview else None)


def _is_camera_frame(path: Path, size: tuple[int, int]) -> bool:
    is_photograph = not is_tiff(path) and MIN_FRAME_ASPECT <= max(size) / min(size) <= MAX_FRAME_ASPECT
    return max(size) <= (MAX_FRAME_SIDE if is_photograph else MAX_VIDEO_FRAME_SIDE) and not _is_georeferenced(path)


def _is_georeferenced(path: Path) -> bool:
    if not can_have_georeferencing(path):
        return False
    from skyablate.data.georeferencing import Georeferencing

    return Georeferencing(path).has_transform
