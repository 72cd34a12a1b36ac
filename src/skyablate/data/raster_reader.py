"""Convert a TIFF of any size, band count and bit depth to uint8 RGB, one chunk at a time."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from rasterio.enums import ColorInterp
from rasterio.windows import Window

from skyablate.config.schema import RasterSettings
from skyablate.data.scaling import ValueRange, compute_value_range, scale_to_uint8, to_float32
from skyablate.data.tiff import TiffFile, use_gdal
from skyablate.errors import SkyablateError
from skyablate.records import Pixels
from skyablate.utils.progress import Reporter

# A chunk consists of whole blocks, so that each block is decoded once. A strip is a block as wide as the image.
CHUNK_SIDE, STRIP_CHUNK_PIXELS, MIN_STRIP_CHUNK_ROWS = 512, 2_000_000, 16

Mask = NDArray[np.bool_]


class Region(NamedTuple):
    pixels: Pixels  # (height, width, 3) RGB
    is_valid: Mask  # (height, width); False for nodata


class RasterReader:
    """Reads `file` with the bands and the scaling of `settings`. All chunks have the same scaling.

    A pixel is nodata if the file's mask or alpha band is 0, or if all its selected bands are NaN or the nodata value.
    """

    def __init__(self, file: TiffFile, settings: RasterSettings, reporter: Reporter | None = None) -> None:
        self.file, self.is_legacy = file, settings.scaling == "legacy"
        self.bands = settings.bands or (file.get_first_bands() if self.is_legacy else file.get_default_bands())
        if max(self.bands) > file.dataset.count:
            raise SkyablateError(
                f"raster.bands={self.bands}, but the last band of {file.path} is {file.dataset.count}."
            )
        # A selected band is data, such as a near-infrared band that GDAL has tagged as alpha by default.
        self._alpha_bands = [file.alpha_band] if file.alpha_band and file.alpha_band not in self.bands else []
        self.height, self.width = file.dataset.shape
        if file.is_tiled:
            self.chunk_width, row_count = _round_up(CHUNK_SIDE, file.block_width), CHUNK_SIDE
        else:
            self.chunk_width, row_count = self.width, max(STRIP_CHUNK_PIXELS // self.width, MIN_STRIP_CHUNK_ROWS)
        self.chunk_height = _round_up(row_count, file.block_height)
        # The digests of the compressed chunks that were all nodata, by their blocks' byte counts.
        self._empty_digests: dict[tuple[int, ...], set[bytes]] = {}
        self._palette = self._read_palette()
        self._value_range = self._compute_value_range(settings, reporter or Reporter())
        # The value of every pixel in a chunk without data.
        is_unscaled = self._value_range is None and self._palette is None
        self.fill_value = int(np.clip(file.nodata or 0, 0, 255)) if is_unscaled else 0

    def list_chunks(self, left: int, top: int, right: int, bottom: int) -> list[Window]:
        """Return the chunks that intersect the given region, row by row."""
        tops = range(top - top % self.chunk_height, bottom, self.chunk_height)
        lefts = range(left - left % self.chunk_width, right, self.chunk_width)
        return [
            Window(x, y, min(self.chunk_width, self.width - x), min(self.chunk_height, self.height - y))
            for y, x in product(tops, lefts)
        ]

    def read_chunk(self, window: Window) -> Region | None:
        """Return a chunk from `list_chunks`, or None if all of it is nodata."""
        if (stored := self._read_stored_values(window)) is None:
            return None
        values, is_opaque, is_valid = stored
        bands = values[: len(self.bands)]
        if self._value_range is not None:
            bands = scale_to_uint8(self._mask_nodata(bands, is_valid), self._value_range)
            if "MINISWHITE" in self.file.structure and not self.is_legacy:
                bands = 255 - bands
        if self._palette is None:
            pixels = np.asarray(cv2.merge(list(bands) * (3 // len(bands))))
        else:
            pixels = self._palette[bands[0]]
        if not self.is_legacy:
            # An 8-bit nodata value is left as it is, because it also occurs in white cars or black shadows.
            if not is_opaque.all():
                pixels = np.asarray(cv2.copyTo(pixels, is_opaque.view(np.uint8), np.zeros_like(pixels)))
        elif len(values) == 4 and values.dtype == np.uint8 and self.file.has_straight_alpha:
            pixels = np.asarray(cv2.multiply(pixels, cv2.merge([values[3]] * 3), scale=1 / 255))
        return Region(pixels, is_valid)

    def read_image(self) -> Pixels:
        """Return the whole upright image (height, width, 3)."""
        image = np.full((self.height, self.width, 3), self.fill_value, np.uint8)
        for window in self.list_chunks(0, 0, self.width, self.height):
            if chunk := self.read_chunk(window):
                image[window.toslices()] = chunk.pixels
        return self.file.to_upright(image)

    def _read_stored_values(self, window: Window) -> tuple[np.ndarray, Mask, Mask] | None:
        """Return the selected bands and any alpha band, the opaque pixels and the valid pixels. None is all nodata."""
        file, bands = self.file, [*self.bands, *self._alpha_bands]
        blocks = file.list_blocks(bands, window) if file.is_tiled else []
        byte_counts = tuple(byte_count for _, byte_count in blocks)
        if blocks and not any(byte_counts):  # a sparse file
            return None
        if byte_counts in self._empty_digests and file.hash_blocks(blocks) in self._empty_digests[byte_counts]:
            return None
        is_opaque = file.read_mask(window) if file.has_mask else np.ones((window.height, window.width), bool)
        if not is_opaque.any():
            return None
        values = file.read_bands(bands, window)
        if self._alpha_bands:
            is_opaque &= values[-1] > 0
        is_valid = is_opaque
        if file.nodata is not None or file.dtype.kind == "f":
            is_valid = is_opaque & ~self._find_nodata(values[: len(self.bands)]).all(axis=0)
        if is_valid.any():
            return values, is_opaque, is_valid
        is_whole_chunk = (window.height, window.width) == (self.chunk_height, self.chunk_width)
        if blocks and is_whole_chunk and file.dataset.compression and not file.has_mask:
            self._empty_digests.setdefault(byte_counts, set()).add(file.hash_blocks(blocks))
        return None

    def _find_nodata(self, values: np.ndarray) -> Mask:
        nodata = self.file.nodata
        if values.dtype.kind != "f":
            return np.zeros(values.shape, bool) if nodata is None else values == (nodata if nodata % 1 else int(nodata))
        with np.errstate(over="ignore"):
            return np.isnan(values) | (values == values.dtype.type(nodata))

    def _mask_nodata(self, values: np.ndarray, is_valid: Mask) -> NDArray[np.float32]:
        """Return `values` as float32 with NaN for nodata. `legacy` scales nodata like any other value."""
        converted = to_float32(values)
        if not self.is_legacy:
            np.copyto(converted, np.nan, where=self._find_nodata(values) | ~is_valid)
        return converted

    def _read_palette(self) -> Pixels | None:
        if self.file.colors[self.bands[0]] != ColorInterp.palette and not (
            "MINISWHITE" in self.file.structure and self.file.dtype == np.uint8 and len(self.file.colors) == 1
        ):
            return None
        with use_gdal(self.file.path):
            colors = self.file.dataset.colormap(self.bands[0])
        indices = range(np.iinfo(self.file.dtype).max + 1)
        return np.array([colors.get(index, (0, 0, 0))[:3] for index in indices], np.uint8)

    def _compute_value_range(self, settings: RasterSettings, reporter: Reporter) -> ValueRange | None:
        """Return None for values that need no scaling. Otherwise read the whole file, unless the range is fixed."""
        if self._palette is not None:
            return None
        if self.file.dtype == np.uint8:
            return (0, 2 ** int(bit_count) - 1) if (bit_count := self.file.structure.get("NBITS")) else None

        def read_chunks() -> Iterator[NDArray[np.float32]]:
            windows = self.list_chunks(0, 0, self.width, self.height)
            for index, window in enumerate(windows, 1):
                if stored := self._read_stored_values(window):
                    yield self._mask_nodata(stored[0][: len(self.bands)], stored[2])
                elif self.is_legacy:
                    yield to_float32(np.full((1, 1, 1), self.file.nodata or 0))
                reporter.report_progress("Measuring the value range", index, len(windows))

        return compute_value_range(read_chunks(), self.file.dtype, settings)


def _round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
