"""Detect a dataset's label format from its files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from skyablate.data.images import IMAGE_SUFFIXES
from skyablate.data.readers import coco, hit_uav
from skyablate.data.readers.paths import filter_by_suffix, get_basename, get_dirname, get_stem, list_files_recursively
from skyablate.data.readers.text import read_head
from skyablate.data.readers.yolo_yaml import find_dataset_configs
from skyablate.errors import SkyablateError

_MAX_PROBED_FILES = 200
_FORMAT_BY_SUFFIX = {".yaml": "yolo", ".yml": "yolo", ".json": "coco"}


def detect_formats(path: Path) -> list[str]:
    """Return the options of the `data` group that could read `path`, most likely first. Raise if there is none."""
    if path.is_file():
        if path.suffix.lower() not in _FORMAT_BY_SUFFIX:
            hint = "Unzip it first." if path.suffix.lower() == ".zip" else "Pass its directory, data.yaml or COCO JSON."
            raise SkyablateError(f"{path} is not a dataset. {hint}")
        return [_FORMAT_BY_SUFFIX[path.suffix.lower()]]
    if hit_uav.find_voc_root(path) != path:
        return ["hit_uav"]
    files = list_files_recursively(path)
    image_stems = set(map(get_stem, filter_by_suffix(IMAGE_SUFFIXES, files)))
    json_files = filter_by_suffix(".json", files)
    is_present = {
        "visdrone": _has_visdrone_labels(path, files, image_stems),
        "yolo": bool(find_dataset_configs(path, files)),
        "coco": any(coco.is_coco_file(path / file) for file in json_files[:_MAX_PROBED_FILES]),
        "voc": any(b"<annotation" in head and b"<annotations" not in head for head in _read_heads(path, ".xml", files)),
    }
    if formats := [name for name in is_present if is_present[name]]:
        return formats
    # No signature matched. Choose by suffix, so that the reader reports what is wrong with the files.
    for suffix, name in ((".txt", "yolo"), (".xml", "voc")):
        if any(get_stem(file) in image_stems for file in filter_by_suffix(suffix, files)):
            return [name]
    if image_stems and json_files:
        return ["coco"]
    raise SkyablateError(
        f"{path} contains {'no labels in a supported format' if image_stems else 'no images'}. "
        "The formats are VisDrone, YOLO, COCO JSON and Pascal VOC."
    )


def _has_visdrone_labels(root: Path, files: Sequence[str], stems: set[str]) -> bool:
    labels = [file for file in files if get_basename(get_dirname(file)) == "annotations" and get_stem(file) in stems]
    rows = [head.strip().partition(b"\n")[0] for head in _read_heads(root, ".txt", labels)]
    # A YOLO row has no commas and an odd number of values.
    return bool(rows) and not any(b"," not in row and len(row.split()) % 2 for row in rows)


def _read_heads(root: Path, suffix: str, files: Sequence[str]) -> Iterator[bytes]:
    return (read_head(root / file) for file in filter_by_suffix(suffix, files)[:_MAX_PROBED_FILES])
