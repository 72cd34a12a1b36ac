"""Read overlapping windows of a raster that does not fit in memory, and build a reduced copy of it along the way."""

import cv2
import numpy as np
from rasterio.windows import Window

from skyablate.data.raster_reader import RasterReader, Region


class WindowReader:
    """Reads windows from the top row to the bottom row. It decodes each chunk once, and keeps those of the current row.

    With a `preview_size` (width, height), `preview` is the raster at that size once the windows have covered it.
    """

    def __init__(self, raster: RasterReader, preview_size: tuple[int, int] | None) -> None:
        self.raster, self._top = raster, 0
        self._chunks: dict[Window, Region | None] = {}
        self.preview = self._create_empty_region(*preview_size) if preview_size else None

    def read_window(self, left: int, top: int, right: int, bottom: int) -> Region | None:
        """Return the given region, or None if all of it is nodata."""
        if top != self._top:
            self._chunks = {key: chunk for key, chunk in self._chunks.items() if key.row_off + key.height > top}
            self._top = top
        windows = self.raster.list_chunks(left, top, right, bottom)
        chunks = [(window, chunk) for window in windows if (chunk := self._load_chunk(window))]
        if not chunks:
            return None
        region = self._create_empty_region(right - left, bottom - top)
        for window, chunk in chunks:
            x, y = window.col_off, window.row_off
            source = np.s_[max(top - y, 0) : bottom - y, max(left - x, 0) : right - x]
            target = np.s_[max(y - top, 0) : y + window.height - top, max(x - left, 0) : x + window.width - left]
            region.pixels[target], region.is_valid[target] = chunk.pixels[source], chunk.is_valid[source]
        return region if region.is_valid.any() else None

    def _load_chunk(self, window: Window) -> Region | None:
        if window not in self._chunks:
            if chunk := self.raster.read_chunk(window):
                self._update_preview(window, chunk)
                if chunk.is_valid.all():  # a broadcast mask needs no memory
                    chunk = chunk._replace(is_valid=np.broadcast_to(True, chunk.is_valid.shape))
            self._chunks[window] = chunk
        return self._chunks[window]

    def _update_preview(self, window: Window, chunk: Region) -> None:
        if self.preview is None:
            return
        scales = np.divide(self.preview.is_valid.shape, (self.raster.height, self.raster.width))
        (top, bottom), (left, right) = (np.array(window.toranges()) * scales[:, None]).round().astype(int).tolist()
        if bottom > top and right > left:
            size, target = (right - left, bottom - top), np.s_[top:bottom, left:right]
            self.preview.pixels[target] = cv2.resize(chunk.pixels, size, interpolation=cv2.INTER_AREA)
            self.preview.is_valid[target] = cv2.resize(
                chunk.is_valid.view(np.uint8), size, interpolation=cv2.INTER_NEAREST
            )

    def _create_empty_region(self, width: int, height: int) -> Region:
        return Region(np.full((height, width, 3), self.raster.fill_value, np.uint8), np.zeros((height, width), bool))
