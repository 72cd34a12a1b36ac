"""List image files, and read their upright size and content digest without decoding them."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from PIL import BmpImagePlugin, ExifTags, Image, JpegImagePlugin, PngImagePlugin, TiffImagePlugin, WebPImagePlugin

from skyablate.config.schema import RasterSettings
from skyablate.data.file_cache import parse_with_disk_cache
from skyablate.data.sidecars import find_mask_file, has_sidecar_nodata
from skyablate.errors import SkyablateError, wrap_os_errors
from skyablate.records import ImageFile
from skyablate.utils.files import hash_file

IMAGE_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
MAX_PIXELS = 250_000_000  # the largest drone and phone sensors have 200 million
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_PILLOW_IMAGE_CLASSES = (
    JpegImagePlugin.JpegImageFile,
    PngImagePlugin.PngImageFile,
    BmpImagePlugin.BmpImageFile,
    WebPImagePlugin.WebPImageFile,
)
_PNG_BIT_DEPTH_OFFSET = 24
_METADATA_VERSION = (2,)  # of the fields that `_read_metadata` returns


class CorruptImageError(SkyablateError):
    """An image file is truncated, corrupt or in an unknown format."""


def list_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the files directly in `directory` that have one of `suffixes` (case-insensitive), sorted by name.

    Hidden files are skipped: macOS writes a metadata file `._x.jpg` next to every `x.jpg` that it copies.
    """
    with wrap_os_errors(f"list the directory {directory}"), os.scandir(directory) as entries:
        names = sorted(entry.name for entry in entries if entry.name[0] != "." and not entry.is_dir())
    return [directory / name for name in names if name.lower().endswith(tuple(suffixes))]


def list_images(directory: Path) -> list[Path]:
    return list_files(Path(directory), IMAGE_SUFFIXES)


def describe_images(paths: Sequence[Path]) -> list[ImageFile]:
    """Return an `ImageFile` for each of `paths`, in order. Only new and changed files are read."""
    by_directory: dict[Path, dict[str, Path]] = defaultdict(dict)
    for path in paths:
        by_directory[path.parent][path.name] = path
    with ThreadPoolExecutor() as pool:  # reading and hashing both release the GIL
        fields = {
            directory: parse_with_disk_cache(
                "image-descriptions", directory, files, _read_metadata, _METADATA_VERSION, pool.map
            )
            for directory, files in by_directory.items()
        }
    return [ImageFile(path, *fields[path.parent][path.name]) for path in paths]


def describe_conversion(files: Sequence[ImageFile], raster: RasterSettings) -> str:
    """Return, as JSON, the values of `raster` and the sidecar files that affect the pixels of `files`.

    It is empty for ordinary images. The values of a run that stores no conversion are omitted, so that it keeps its id.
    """
    described = describe_images([file.path for file in files if file.raster_keys is None])  # from a user's reader
    keys = set(" ".join({file.raster_keys or "" for file in (*files, *described)}).split())
    values = {key: value for key, value in raster.model_dump(include=keys).items() if value not in (None, "legacy")}
    tiffs = [file for file in (*files, *described) if "bands" in (file.raster_keys or "")]
    if raster.scaling != "legacy" and (sidecars := sorted(filter(None, map(_describe_sidecars, tiffs)))):
        values["sidecars"] = hashlib.sha256(" ".join(sidecars).encode()).hexdigest()[:32]
    return json.dumps(values) if values else ""


def _describe_sidecars(file: ImageFile) -> str:
    """Return a key of the mask and the nodata value in the sidecar files of a TIFF. It is empty without them."""
    mask_path = find_mask_file(file.path)
    if not (mask_path or has_sidecar_nodata(file.path)):
        return ""
    from skyablate.data.tiff import read_sidecar_nodata

    return f"{file.digest}:{mask_path and hash_file(mask_path)}:{read_sidecar_nodata(file.path)}"


def read_image_bytes(path: Path) -> bytes:
    with wrap_os_errors(f"read the image {path}"):
        return path.read_bytes()


def make_corrupt_image_error(path: Path) -> CorruptImageError:
    return CorruptImageError(f"{path} is truncated, corrupt or not an image. Copy or download it again.")


def is_tiff(path: Path) -> bool:
    """Return whether `path` has a TIFF signature. As for the other formats, its suffix does not matter."""
    with wrap_os_errors(f"read the image {path}"), path.open("rb") as file:
        return file.read(4) in TiffImagePlugin.PREFIXES


def read_upright_size(path: Path) -> tuple[int, int]:
    """Return (width, height) after EXIF rotation, from the file's header."""
    if is_tiff(path):
        from skyablate.data.tiff import TiffFile  # imported lazily, because other formats do not need GDAL

        with TiffFile(path, read_sidecars=False) as file:
            return file.size
    return _read_header(path)[0]


def read_format(path: Path) -> tuple[str | None, bool]:
    """Return the format of an image other than a TIFF, such as "JPEG", and whether EXIF rotates or mirrors it."""
    _read_header(path)  # raises for a corrupt file
    with path.open("rb") as file:
        image = _open_image(file)
        return image.format, _get_orientation(image) in range(2, 9)


def require_pixel_limit(path: Path, size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise _make_pixel_limit_error(path)


def _make_pixel_limit_error(path: Path) -> SkyablateError:
    return SkyablateError(
        f"{path} has more than {MAX_PIXELS // 10**6} million pixels, the limit for an image that is read whole. "
        "Split it into tiles. `skyablate predict` reads a larger TIFF by windows."
    )


def _read_metadata(path: Path) -> tuple[Any, ...]:
    """Return the fields of an `ImageFile` that follow its path."""
    if is_tiff(path):
        from skyablate.data.tiff import TiffFile

        with TiffFile(path, read_sidecars=False) as tiff:
            require_pixel_limit(path, size := tiff.size)
            raster_keys = "bands" if tiff.is_ordinary() else "bands scaling"
    else:
        size, needs_scaling = _read_header(path)
        require_pixel_limit(path, size)
        raster_keys = "scaling" if needs_scaling else ""
    return *size, hashlib.sha256(read_image_bytes(path)).hexdigest()[:32], raster_keys


def _read_header(path: Path) -> tuple[tuple[int, int], bool]:
    """Return the upright size of an image other than a TIFF, and whether it has more than 8 bits per channel."""
    with wrap_os_errors(f"read the image {path}"), path.open("rb") as file:
        header = file.read(_PNG_BIT_DEPTH_OFFSET + 1)
        try:
            image = _open_image(file)
            size = image.size[::-1] if _get_orientation(image) in _TRANSPOSED_ORIENTATIONS else image.size
        except Image.DecompressionBombError as error:
            raise _make_pixel_limit_error(path) from error
        except (OSError, ValueError) as error:
            raise make_corrupt_image_error(path) from error
    # Pillow gives a 16-bit color PNG the mode of an 8-bit one.
    return size, header[-1] > 8 if image.format == "PNG" else image.mode.startswith(("I", "F"))


def _open_image(file: BinaryIO) -> Image.Image:
    """Parse the header with a format's class, because `Image.open` applies a global limit below `MAX_PIXELS`."""
    for image_class in _PILLOW_IMAGE_CLASSES:
        file.seek(0)
        with suppress(SyntaxError, OSError):  # raised for a file of another format
            return image_class(file)
    return Image.open(file)


def _get_orientation(image: Image.Image) -> int | None:
    # `getexif()` also reads XMP, which OpenCV ignores.
    exif = Image.Exif()
    with suppress(SyntaxError):  # a malformed EXIF block, which OpenCV skips too
        exif.load(image.info.get("exif", b""))
    return exif.get(ExifTags.Base.Orientation)
