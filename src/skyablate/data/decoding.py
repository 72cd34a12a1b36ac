"""Decode image files. This is separate from `images.py` so that planning a study does not import OpenCV."""

from pathlib import Path
from typing import cast

import cv2
import numpy as np

from skyablate.config.schema import RasterSettings
from skyablate.data.images import (
    CorruptImageError,
    is_tiff,
    make_corrupt_image_error,
    read_image_bytes,
    read_upright_size,
    require_pixel_limit,
)
from skyablate.data.scaling import compute_value_range, scale_to_uint8, to_float32
from skyablate.records import Pixels

DEFAULT_RASTER = RasterSettings()
# One or three channels, EXIF rotation applied, no alpha.
_IMREAD_FLAGS = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_COLOR_CHUNKS = (b"iCCP", b"sRGB", b"cHRM", b"gAMA", b"sBIT", b"bKGD")


def decode_image(path: Path, raster: RasterSettings = DEFAULT_RASTER) -> Pixels:
    """Return the image as (height, width, 3) uint8 RGB, with its EXIF rotation and the conversion `raster` applied.

    A truncated or undecodable file raises `SkyablateError`. JPEG has no checksum, so bytes overwritten in the
    middle of a file give corrupt pixels and at most a warning from libjpeg.
    """
    if is_tiff(path):
        # Imported lazily, because loading GDAL takes time that other formats do not need.
        from skyablate.data.raster_reader import RasterReader
        from skyablate.data.tiff import TiffFile

        with TiffFile(path, read_sidecars=raster.scaling != "legacy") as file:
            require_pixel_limit(path, file.size)
            return RasterReader(file, raster).read_image()
    require_pixel_limit(path, read_upright_size(path))  # before the image's memory is allocated
    pixels = _decode_with_opencv(read_image_bytes(path), _IMREAD_FLAGS)
    if pixels is None:
        raise make_corrupt_image_error(path)
    if pixels.dtype != np.uint8:
        bands = to_float32(np.atleast_3d(pixels).transpose(2, 0, 1))
        pixels = cv2.merge(list(scale_to_uint8(bands, compute_value_range([bands], pixels.dtype, raster))))
    if pixels.ndim == 2:
        return cast(Pixels, cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB))
    return cast(Pixels, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels))


def is_decodable(path: Path, raster: RasterSettings = DEFAULT_RASTER) -> bool:
    """Return whether the file is intact. A JPEG is decoded at 1/8 scale, which is faster."""
    if is_tiff(path):
        try:
            decode_image(path, raster)
        except CorruptImageError:
            return False
        return True
    content = read_image_bytes(path)
    flags = cv2.IMREAD_REDUCED_GRAYSCALE_8 if content.startswith(b"\xff\xd8") else _IMREAD_FLAGS
    return _decode_with_opencv(content, flags) is not None


def _decode_with_opencv(content: bytes, flags: int) -> np.ndarray | None:
    # OpenCV would log each failure, without the file's name, before the caller reports it.
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_FATAL)
    # `imread` accepts a truncated JPEG, and cannot open non-ASCII paths on Windows.
    return cv2.imdecode(np.frombuffer(_remove_png_color_chunks(content), np.uint8), flags)


def _remove_png_color_chunks(content: bytes) -> bytes:
    """Remove the chunks that OpenCV ignores, but for which libpng prints warnings that cannot be disabled."""
    offset = len(_PNG_SIGNATURE)
    while content.startswith(_PNG_SIGNATURE) and (name := content[offset + 4 : offset + 8]) not in (b"IDAT", b""):
        end = offset + 12 + int.from_bytes(content[offset : offset + 4])
        if name in _PNG_COLOR_CHUNKS:
            content = content[:offset] + content[end:]
        else:
            offset = end
    return content
