"""Find the files in which GIS programs store a raster's mask, nodata value and position, without loading GDAL."""

import os
from pathlib import Path

from skyablate.errors import wrap_os_errors


def find_mask_file(path: Path) -> Path | None:
    """Return the external mask of the TIFF `path`, which GDAL writes by default before version 3.9."""
    return Path(name) if os.path.isfile(name := f"{path}.msk") else None  # noqa: PTH113 (False for a name too long)


def has_sidecar_nodata(path: Path) -> bool:
    """Return whether the .aux.xml file of `path` declares a nodata value. Most of these files have only statistics."""
    with wrap_os_errors(f"read {(name := f'{path}.aux.xml')}"):
        return os.path.isfile(name) and b"<NoDataValue" in Path(name).read_bytes()  # noqa: PTH113


def can_have_georeferencing(path: Path) -> bool:
    """Return whether `path` has a TIFF suffix, or is a JPEG or PNG file with a world file or an .aux.xml file."""
    suffix = path.suffix
    if suffix.lower() not in (".jpg", ".jpeg", ".png"):
        return suffix.lower() in (".tif", ".tiff")
    world_suffixes = f".{suffix[1]}{suffix[-1]}w", f"{suffix}w", ".wld"
    names = [path.with_suffix(convert(item)) for item in world_suffixes for convert in (str.lower, str.upper)]
    return any(map(os.path.isfile, [Path(f"{path}.aux.xml"), *names]))
