"""Open a TIFF or GeoTIFF file with rasterio, and read its layout and stored values."""

import hashlib
import io
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import rasterio
from numpy.typing import NDArray
from PIL import ExifTags, TiffImagePlugin
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import RasterioError
from rasterio.session import DummySession
from rasterio.windows import Window

from skyablate.data.images import MAX_PIXELS, make_corrupt_image_error
from skyablate.data.sidecars import find_mask_file, has_sidecar_nodata
from skyablate.errors import SkyablateError

# GDAL's default is 5% of the machine's memory. Each block is read once, so a cache gains nothing.
BLOCK_CACHE_BYTES = 32 << 20
_UNASSOCIATED_ALPHA = 2  # in the tag ExtraSamples
_RGB_NAMES = ("red", "green", "blue")
# For each value of the orientation tag: whether to transpose, then to flip the rows, then to flip the columns.
_ORIENTATIONS = {2: (0, 0, 1), 3: (0, 1, 1), 4: (0, 1, 0), 5: (1, 0, 0), 6: (1, 0, 1), 7: (1, 1, 1), 8: (1, 1, 0)}
_WARNINGS_LOCK = threading.Lock()  # `catch_warnings` is not thread-safe


@contextmanager
def use_gdal(path: Path, read_sidecars: bool = False) -> Iterator[None]:
    """Configure GDAL for the calling thread, and convert its errors to a `SkyablateError` that names `path`.

    A sidecar file with masks or overviews can be in a format that refers to a URL. GDAL therefore looks for
    sidecars only while metadata is read, and `TiffFile` opens a mask file itself, as a TIFF.
    """
    options = {} if read_sidecars else {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR"}
    try:
        with rasterio.Env(session=DummySession(), GDAL_CACHEMAX=BLOCK_CACHE_BYTES, **options):
            yield
    except RasterioError as error:
        if "codec" in (reason := str(error.__cause__ or error)):
            raise SkyablateError(f"{path} has a compression that rasterio does not support: {reason}") from error
        raise make_corrupt_image_error(path) from error


def open_dataset(path: Path, driver: str = "GTiff") -> Any:
    """Open the local file `path` with `driver` alone. Call it inside `use_gdal`."""
    # GDAL takes only UTF-8 names. An absolute path cannot be mistaken for a URL.
    name = str(path.absolute())
    source = name if name == name.encode(errors="replace").decode() else io.BytesIO(path.read_bytes())
    with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):  # an ordinary TIFF has no georeferencing
        return rasterio.open(source, driver=driver)


def read_sidecar_nodata(path: Path) -> float | None:
    """Return the nodata value that the .aux.xml file of the TIFF `path` declares, if any."""
    if not has_sidecar_nodata(path):
        return None
    with use_gdal(path, read_sidecars=True), open_dataset(path) as dataset:
        return dataset.nodata


class TiffFile:
    """An open TIFF. Bands are numbered from 1, and windows are in stored pixels. Use it from one thread at a time."""

    def __init__(self, path: Path, read_sidecars: bool = True) -> None:
        self.path = path
        with use_gdal(path):
            self.dataset = dataset = open_dataset(path)
            self._has_internal_mask = dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]
            self.structure = {**dataset.tags(ns="IMAGE_STRUCTURE"), **dataset.tags(1, ns="IMAGE_STRUCTURE")}
            self.colors = dict(zip(dataset.indexes, dataset.colorinterp, strict=True))
        if dataset.dtypes[0].startswith("complex"):
            raise SkyablateError(f"{path} has complex values. Convert them to amplitudes.")
        self.dtype = np.dtype(dataset.dtypes[0])
        self.block_height, self.block_width = dataset.block_shapes[0]
        if self.block_height * self.block_width > MAX_PIXELS:
            raise SkyablateError(
                f"{path} has more than {MAX_PIXELS // 10**6} million pixels in one block. "
                "Convert it with: gdal_translate -co TILED=YES"
            )
        self.is_tiled = self.block_width < dataset.width
        self.alpha_band = next((band for band, color in self.colors.items() if color == ColorInterp.alpha), None)
        orientation, extra_samples = _read_tags(path, ExifTags.Base.Orientation, TiffImagePlugin.EXTRASAMPLES)
        self.orientation = _ORIENTATIONS.get(orientation, (0, 0, 0))
        self.has_straight_alpha = extra_samples == (_UNASSOCIATED_ALPHA,)
        self.size: tuple[int, int] = dataset.shape if self.orientation[0] else dataset.shape[::-1]  # upright
        self.nodata = dataset.nodata
        if read_sidecars and (nodata := read_sidecar_nodata(path)) is not None:
            self.nodata = nodata
        self._mask_file = self._open_mask_file() if read_sidecars and not self._has_internal_mask else None
        self.has_mask = self._has_internal_mask or self._mask_file is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.dataset.close()
        if self._mask_file:
            self._mask_file.dataset.close()

    def get_first_bands(self) -> list[int]:
        """Return the first three bands other than alpha, or the first one if there are fewer."""
        bands = [band for band in self.colors if band != self.alpha_band] or [1]
        return bands[:3] if len(bands) >= 3 else bands[:1]

    def get_default_bands(self) -> list[int]:
        """Return the bands that are described or tagged as red, green and blue, or else `get_first_bands()`."""
        descriptions = [(description or "").lower() for description in self.dataset.descriptions]
        for names in (descriptions, [color.name for color in self.colors.values()]):
            if set(_RGB_NAMES) <= set(names):
                return [names.index(name) + 1 for name in _RGB_NAMES]
        return self.get_first_bands()

    def is_ordinary(self) -> bool:
        """Return whether this is an 8-bit gray, palette or RGB image, which has the same pixels in every release."""
        bands = self.get_default_bands()
        is_rgb = [color.name for color in self.colors.values()][:3] == list(_RGB_NAMES) and bands == [1, 2, 3]
        if self.dtype != np.uint8 or self._has_internal_mask or not (len(self.colors) == 1 or is_rgb):
            return False
        if self.structure.get("SOURCE_COLOR_SPACE") == "YCbCr":  # OpenCV upsampled the chroma differently
            return False
        return not self.alpha_band or bool(np.isin(self.read_bands([self.alpha_band]), (0, 255)).all())

    def read_bands(self, bands: Sequence[int], window: Window | None = None) -> np.ndarray:
        """Return the stored values (len(bands), height, width)."""
        with use_gdal(self.path):
            return self.dataset.read(list(bands), window=window)

    def read_mask(self, window: Window) -> NDArray[np.bool_]:
        """Return the valid pixels (height, width) of a file for which `has_mask` is true."""
        if self._mask_file:
            return self._mask_file.read_bands([1], window)[0] > 0
        with use_gdal(self.path):
            return self.dataset.read_masks(1, window=window) > 0

    def list_blocks(self, bands: Sequence[int], window: Window) -> list[tuple[int, int]]:
        """Return the offset and byte count of each block in `window` of a tiled file. An omitted block has (0, 0)."""
        (top, bottom), (left, right) = window.toranges()
        with use_gdal(self.path):
            return [
                (self._get_block_tag("OFFSET", band, column, row), self._get_block_tag("SIZE", band, column, row))
                for band in (bands if self.structure.get("INTERLEAVE") == "BAND" else bands[:1])
                for row in range(top // self.block_height, -(-bottom // self.block_height))
                for column in range(left // self.block_width, -(-right // self.block_width))
            ]

    def hash_blocks(self, blocks: Sequence[tuple[int, int]]) -> bytes:
        """Hash the compressed bytes of `blocks`, which come from `list_blocks`."""
        digest = hashlib.sha256()
        with self.path.open("rb") as file:
            for offset, byte_count in blocks:
                file.seek(offset)
                digest.update(file.read(byte_count))
        return digest.digest()

    def to_upright(self, pixels: np.ndarray) -> np.ndarray:
        """Apply the orientation tag to the stored `pixels` (height, width, 3)."""
        is_transposed, *flips = self.orientation
        pixels = pixels.swapaxes(0, 1) if is_transposed else pixels
        return np.ascontiguousarray(np.flip(pixels, tuple(np.flatnonzero(flips))))

    def to_stored_points(self, points: np.ndarray) -> np.ndarray:
        """Convert the xy `points` (..., 2) of the upright image to stored pixels."""
        is_transposed, *flips = self.orientation
        points = np.where(flips[::-1], self.size - points, points)
        return points[..., ::-1] if is_transposed else points

    def _open_mask_file(self) -> "TiffFile | None":
        if (path := find_mask_file(self.path)) is None:
            return None
        if (file := TiffFile(path)).dataset.shape != self.dataset.shape:
            raise SkyablateError(f"The mask {path} differs in size from {self.path}. Delete it, or create it again.")
        return file

    def _get_block_tag(self, name: str, band: int, column: int, row: int) -> int:
        return int(self.dataset.get_tag_item(f"BLOCK_{name}_{column}_{row}", "TIFF", bidx=band) or 0)


def _read_tags(path: Path, *tags: int) -> list[Any]:
    """Return the values of `tags` that GDAL does not report, or None for an absent one."""
    with path.open("rb") as file, _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):
        header = file.read(16)
        is_bigtiff = b"+" in header[2:4]
        directory = TiffImagePlugin.ImageFileDirectory_v2(header if is_bigtiff else header[:8])
        file.seek(directory.next)
        directory.load(file)
        return [directory.get(tag) for tag in tags]
