"""YOLO: one text file per image, with splits defined by `data.yaml`, by image lists or by directories."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from skyablate.data.file_cache import cache_by_file_stamp
from skyablate.data.images import IMAGE_SUFFIXES, list_files, list_images
from skyablate.data.readers import listing, paths
from skyablate.data.readers.geometry import enclose_points
from skyablate.data.readers.listing import DEFAULT_SPLIT_BY, DEFAULT_VAL_FRACTION, DatasetListing, LabelEntry, Subset
from skyablate.data.readers.paths import filter_by_suffix, list_files_recursively, pair_by_stem, parse_split_name
from skyablate.data.readers.text import quote_value, read_lines
from skyablate.data.readers.yolo_yaml import (
    MAX_CLASSES,
    DatasetConfig,
    check_class_count,
    find_dataset_configs,
    locate_path,
    read_config,
)
from skyablate.errors import SkyablateError, format_truncated_list
from skyablate.records import Boxes, Labels, Split

# Written by labelImg and Label Studio, by CVAT, and by Roboflow's Darknet export.
_CLASS_LIST_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_IMAGE_DIRECTORIES = ("images", "jpegimages", "image", "imgs", "img")
_LABEL_DIRECTORIES = ("labels", "Labels", "label", "annotations")

# Labeling tools let a box extend past the image, but a value outside this range is in pixels or percent.
_MIN_VALUE, _MAX_VALUE = -0.5, 1.5
_ROW_MIN, _ROW_MAX = np.array([[0, _MIN_VALUE, _MIN_VALUE, 0, 0], [MAX_CLASSES - 1, *[_MAX_VALUE] * 4]])
_ROW_HINT = "A row is a class index, then center x, center y, width and height in [0, 1], separated by spaces."
CXCYWH_TO_XYXY = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])


def read(
    split: str,
    root: str,
    names: Sequence[str] | None = None,
    val_share: float = DEFAULT_VAL_FRACTION,
    split_seed: int = 0,
    split_by: str = DEFAULT_SPLIT_BY,
) -> Split:
    """Read `split` from `root`, which is the dataset's directory or YAML file. `names` sets the classes, in order."""
    return list_dataset(paths.resolve_root(root), names).build_split(split, val_share, split_seed, split_by)


def list_dataset(root: Path, names: Sequence[str] | None = None) -> DatasetListing:
    """Determine the classes and the images of each split."""
    if root.is_file():
        config, root = read_config(root), root.parent
        # The YAML file's directory may be unrelated to the data, so it is listed only if the config is incomplete.
        files = [] if (names or config.class_names) and config.sources else list_files_recursively(root)
    else:
        files = list_files_recursively(root)
        config = _find_and_read_config(root, files)
    class_names = listing.parse_class_names(names) or config.class_names or _read_class_list(root, files)
    check_class_count(root, len(class_names))
    class_ids: Sequence[int] = range(len(class_names) or config.num_classes or MAX_CLASSES)
    if class_names and len(class_names) == len(config.class_ids):
        class_ids = config.class_ids
    reader = _SubsetReader(class_ids, config.has_keypoints)

    sources_by_split = config.sources or _find_image_lists(root, files)
    readers = {split: partial(reader.read_sources, sources, root) for split, sources in sources_by_split.items()} or {
        split: partial(reader.read_image_labels, images, root, report_orphans=True)
        for split, images in _group_by_directory(root, files, reader).items()
    }
    if not readers:
        raise SkyablateError(
            f"{root} contains no YOLO data: images with .txt files of the same names, next to them or in labels/."
            + paths.make_wrong_format_hint(root)
        )
    if class_names:
        return DatasetListing(root, class_names, readers, config.notes, label_ids=class_ids)
    entries = (entry for read_subset in readers.values() for entry in read_subset().entries)
    num_classes = config.num_classes or 1 + max((int(entry.labels.max(initial=0)) for entry in entries), default=0)
    note = f"{root} does not name its classes, so their indices are used. Set names with 'data.names=[car,bus]'."
    return DatasetListing(root, [str(index) for index in range(num_classes)], readers, [*config.notes, note])


class _SubsetReader:
    """Finds and reads the label files of images, listing each directory once."""

    def __init__(self, class_ids: Sequence[int], has_keypoints: bool) -> None:
        self._read_labels = partial(read_labels, class_ids=np.array(class_ids), has_keypoints=has_keypoints)
        self._label_files: dict[Path, dict[str, Path]] = {}

    def find_label_files(self, image_directory: Path) -> dict[str, Path]:
        """Return the text files by their image's stem, from the parallel label directory or `image_directory`."""
        if image_directory not in self._label_files:
            existing = [directory for directory in _list_label_directories(image_directory) if directory.is_dir()]
            files = (file for directory in (image_directory, *existing[:1]) for file in list_files(directory, [".txt"]))
            image_stems = (image.stem for image in list_images(image_directory))
            self._label_files[image_directory] = pair_by_stem(image_stems, files)
        return self._label_files[image_directory]

    def read_sources(self, sources: Sequence[Path], root: Path) -> Subset:
        """Read the labels of the images in `sources`, which are directories or image lists."""
        images = list(dict.fromkeys(image for source in sources for image in _list_source_images(source, root)))
        return self.read_image_labels(images, sources[0], report_orphans=all(source.is_dir() for source in sources))

    def read_image_labels(self, images: Sequence[Path], location: Path, report_orphans: bool) -> Subset:
        """Read the labels of `images`. With `report_orphans`, add a note on label files that have no image."""
        entries, unlabeled = [], []
        used: dict[Path, Path] = {}
        for image in images:
            if (file := self.find_label_files(image.parent).get(image.stem)) is None:
                unlabeled.append(image)
                entries.append(LabelEntry(image, location, np.empty((0, 4)), np.empty(0, np.int64)))
            elif (first_image := used.setdefault(file, image)) is not image:
                raise SkyablateError(f"{file} matches both {first_image} and {image}. Rename or remove one.")
            else:
                entries.append(LabelEntry(image, file, *self._read_labels(file), is_normalized=True))
        notes = listing.describe_unlabeled_images(unlabeled, len(images), location)
        if unlabeled and not used:
            image = unlabeled[0]
            expected = " or ".join(map(str, [*_list_label_directories(image.parent)[:1], image.parent]))
            notes.append(f"The labels of {image.name} are expected as {image.stem}.txt in {expected}.")
        directories = dict.fromkeys(image.parent for image in images) if report_orphans else {}
        files = (file for directory in directories for file in self.find_label_files(directory).values())
        if orphans := [file for file in files if file not in used and not is_metadata_file(file.name)]:
            notes.append(f"{len(orphans):,} label files have no image, and are not used: {orphans[0]}")
        return Subset(entries, notes)


def _list_label_directories(image_directory: Path) -> list[Path]:
    """Return the candidate paths that replace the last `images` component by `labels` or a synonym."""
    parts = image_directory.parts
    indices = [index for index, part in enumerate(parts) if part.lower() in _IMAGE_DIRECTORIES]
    return [Path(*parts[:index], name, *parts[index + 1 :]) for index in indices[-1:] for name in _LABEL_DIRECTORIES]


def is_metadata_file(name: str) -> bool:
    is_documentation = name.upper().startswith(("README", "LICENSE"))
    return is_documentation or name in _CLASS_LIST_FILES or bool(parse_split_name(name[:-4]))


def _find_and_read_config(root: Path, files: Sequence[str]) -> DatasetConfig:
    candidates = find_dataset_configs(root, files)
    if len(candidates) > 1:
        raise SkyablateError(f"Both {candidates[0]} and {candidates[1]} define a dataset. Set data.root to one.")
    return read_config(candidates[0]) if candidates else DatasetConfig()


def _read_class_list(root: Path, files: Sequence[str]) -> list[str]:
    """Return the longest class list. labelImg writes one per directory, and appends to it when a class is added."""
    list_paths = [root / file for file in files if paths.get_basename(file) in _CLASS_LIST_FILES]
    class_lists = {path: list(read_lines(path).values()) for path in list_paths}
    if not class_lists:
        return []
    longest_path = max(class_lists, key=lambda path: len(class_lists[path]))
    for path, names in class_lists.items():
        if names != class_lists[longest_path][: len(names)]:
            raise SkyablateError(f"{longest_path} and {path} number the classes differently. Make the labels agree.")
    return class_lists[longest_path]


def _find_image_lists(root: Path, files: Sequence[str]) -> dict[str, list[Path]]:
    text_files = (file for file in files if "/" not in file and file.endswith(".txt"))
    return {split: [root / file] for file in text_files if (split := parse_split_name(paths.strip_suffix(file)))}


def _group_by_directory(root: Path, files: Sequence[str], reader: _SubsetReader) -> dict[str, list[Path]]:
    """Group images by split, using directories named `images` or with labels. Others contain plots and previews."""
    by_directory = defaultdict(list)
    for image in filter_by_suffix(IMAGE_SUFFIXES, files):
        by_directory[paths.get_dirname(image)].append(root / image)
    labeled = {
        directory
        for directory, images in by_directory.items()
        if not reader.find_label_files(root / directory).keys().isdisjoint(image.stem for image in images)
    }
    images_by_split: dict[str, list[Path]] = defaultdict(list)
    for directory, images in by_directory.items() if labeled else ():
        if directory in labeled or set(directory.lower().split("/")).intersection(_IMAGE_DIRECTORIES):
            images_by_split[paths.infer_split(directory)] += images
    return images_by_split


def _list_source_images(source: Path, root: Path) -> list[Path]:
    if source.is_dir():
        return [source / image for image in filter_by_suffix(IMAGE_SUFFIXES, list_files_recursively(source))]
    images = []
    for line_number, line in read_lines(source).items():
        image = locate_path(line, [source.parent, root]) or locate_path(unquote(line), [source.parent, root])
        if image is None or not line.lower().endswith(IMAGE_SUFFIXES):
            raise SkyablateError(f"{source}, line {line_number}: there is no image {quote_value(line)}.")
        images.append(image)
    return images


def read_labels(path: Path, class_ids: Labels, has_keypoints: bool = False) -> tuple[Boxes, Labels]:
    """Return normalized xyxy boxes (n, 4), and labels (n,) that index the ascending `class_ids`.

    A polygon or rotated box gives its bounding box.
    """
    boxes, ids = (_read_pose_file if has_keypoints else _read_box_file)(path)
    labels = class_ids.searchsorted(ids)
    if (is_unknown := class_ids.take(labels, mode="clip") != ids).any():
        line_number, line = list(read_lines(path).items())[is_unknown.argmax()]
        has_gaps = class_ids[-1] >= len(class_ids)
        indices = format_truncated_list(list(map(str, class_ids)), 20) if has_gaps else f"0 to {class_ids[-1]}"
        raise SkyablateError(
            f"{path}, line {line_number}: {quote_value(line)} has an unknown class. "
            f"The dataset has {len(class_ids)} classes, with indices {indices}."
        )
    return boxes, labels


def _parse_label_file(path: Path, max_columns: int | None = None) -> tuple[Boxes, Labels]:
    lines = read_lines(path)
    table = _parse_box_table(list(lines.values()))
    if table is None:
        table = np.empty((len(lines), 5))
        for row, (line_number, line) in zip(table, lines.items(), strict=True):
            try:
                row[:] = parse_row(line.split()[:max_columns])
            except ValueError as error:
                raise SkyablateError(f"{path}, line {line_number}: {quote_value(line)} {error}. {_ROW_HINT}") from None
    return table[:, 1:] @ CXCYWH_TO_XYXY, table[:, 0].astype(np.int64)


_read_box_file = cache_by_file_stamp(_parse_label_file)
_read_pose_file = cache_by_file_stamp(partial(_parse_label_file, max_columns=5))


def _parse_box_table(lines: list[str]) -> NDArray[np.float64] | None:
    """Return an (n, 5) array if every line is a valid box, else None. This is the fast path for nearly every file."""
    with suppress(ValueError):
        table = np.loadtxt(lines, comments=None, ndmin=2) if lines else np.empty((0, 5))
        if table.shape[1] == 5 and ((table >= _ROW_MIN) & (table <= _ROW_MAX)).all() and not (table[:, 0] % 1).any():
            return table
    return None


def parse_numbers(tokens: list[str]) -> list[float]:
    try:
        return list(map(float, tokens))
    except ValueError:
        has_commas = any("," in token for token in tokens)
        raise ValueError("has commas" if has_commas else "has a value that is not a number") from None


def parse_row(tokens: list[str]) -> list[float]:
    """Return [class, center x, center y, width, height] for a box or polygon, which may end in CVAT's track id."""
    row = parse_numbers(tokens)
    if (len(row) == 6 and row[5].is_integer()) or (len(row) > 6 and len(row) % 2 == 0 and tokens[-1].isdecimal()):
        row.pop()
    label, *values = row
    if len(row) == 6:
        raise ValueError("has a sixth value that is not an integer track id; labels have no confidence")
    if len(row) < 5 or len(values) % 2:
        raise ValueError(f"has {len(row)} value{'s' if values else ''}, which is neither a box nor a polygon")
    if not all(map(math.isfinite, row)):
        raise ValueError("has a value that is not a finite number")
    if not (0 <= label < MAX_CLASSES and label.is_integer()):
        raise ValueError(f"has a class that is not an integer from 0 to {MAX_CLASSES - 1:,}")
    # A negative size is that of a box drawn from another corner.
    if min(values if len(row) > 5 else values[:2]) < _MIN_VALUE or max(map(abs, values)) > _MAX_VALUE:
        raise ValueError("is far outside the image; if it is in pixels, divide by the image's width and height")
    if len(row) == 5:
        return row
    left, top, right, bottom = enclose_points(values[::2], values[1::2])
    return [label, (left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
