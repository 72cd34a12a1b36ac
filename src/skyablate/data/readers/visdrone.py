"""VisDrone-DET in its official layout: one directory per split, which contains `images/` and `annotations/`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from skyablate.data.images import IMAGE_SUFFIXES, describe_images, list_files, list_images
from skyablate.data.readers.geometry import order_corners
from skyablate.data.readers.paths import SplitNotFoundError, make_wrong_format_hint, pair_by_stem
from skyablate.data.readers.text import quote_value, read_text
from skyablate.errors import SkyablateError, format_suggestion, wrap_os_errors
from skyablate.records import Boxes, ImageFile, Labels, Record, Split

CLASSES = ("pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor")
COLUMNS = ("left", "top", "width", "height", "score", "category", "truncation", "occlusion")
IGNORED_REGION = 0
OTHERS = 11

_OFFICIAL_SPLIT_NAMES = {"train": "train", "val": "val", "test": "test-dev", "challenge": "test-challenge"}
_SPLIT_PATTERNS = {"train": "train", "val": "val", "test": "test([-_]?dev)?", "challenge": "(test[-_]?)?challenge"}
_CATEGORY_HINT = "Use 1 to 10 for the classes, 0 for an ignored region or 11 for others."


@dataclass(frozen=True)
class VisDroneRows:
    """The rows of one label or result file, in file order."""

    boxes: Boxes  # (n, 4), xyxy
    scores: NDArray[np.float64]  # (n,)
    categories: Labels  # (n,), 0 to 11
    line_numbers: list[int]  # 1-based


def read(split: str, root: str) -> Split:
    """Read `train`, `val`, `test` or `challenge` from `root`, the parent of VisDrone2019-DET-train and its siblings."""
    if split not in _SPLIT_PATTERNS:
        raise SkyablateError(
            f"VisDrone has train, val, test and challenge, but no '{split}'.{format_suggestion(split, _SPLIT_PATTERNS)}"
        )
    directory = _find_split_directory(Path(root).expanduser(), split)
    return _read_challenge_split(directory) if split == "challenge" else read_split_directory(directory, split)


def read_split_directory(directory: Path, split_name: str) -> Split:
    """Read a directory that contains `images/` and `annotations/` as the split `split_name`."""
    directory = Path(directory).expanduser().absolute()
    for name in ("images", "annotations"):
        if not (directory / name).is_dir():
            raise SkyablateError(
                f"There is no directory {directory / name}. A VisDrone split contains images/ and annotations/, "
                "as extracted from the official archive."
            )
    image_paths = _list_split_images(directory)
    label_paths = match_text_files(image_paths, directory / "annotations", "label")
    # Parse the labels first, so that an error is reported before gigabytes of images are hashed.
    rows = [read_rows(path, allow_flipped=True) for path in label_paths]
    return Split(split_name, CLASSES, tuple(map(_build_record, describe_images(image_paths), rows)), is_visdrone=True)


def is_split_directory(directory: Path) -> bool:
    return (directory / "images").is_dir() and (directory / "annotations").is_dir()


def _list_split_images(directory: Path) -> list[Path]:
    if not (paths := list_images(directory / "images")):
        raise SkyablateError(f"{directory / 'images'} contains no images ({', '.join(IMAGE_SUFFIXES)}).")
    return paths


def _read_challenge_split(directory: Path) -> Split:
    boxes, labels = np.empty((0, 4)), np.empty(0, np.int64)
    images = describe_images(_list_split_images(directory.absolute()))
    records = tuple(Record(image, boxes, labels, boxes) for image in images)
    note = "The labels of test-challenge are withheld, so it is not scored. Use it with `eval --submission`."
    return Split("challenge", CLASSES, records, is_visdrone=True, notes=(note,))


def _build_record(image: ImageFile, rows: VisDroneRows) -> Record:
    is_kept = rows.categories != OTHERS
    # In a label file, a score of 0 marks a box that is excluded from scoring.
    is_ignored = is_kept & ((rows.categories == IGNORED_REGION) | (rows.scores == 0))
    is_object = is_kept & ~is_ignored
    boxes, flipped_count = order_corners(rows.boxes)
    return Record(
        image, boxes[is_object], rows.categories[is_object] - 1, boxes[is_ignored], flipped_count=flipped_count
    )


def _find_split_directory(root: Path, split: str) -> Path:
    official_name = f"VisDrone2019-DET-{_OFFICIAL_SPLIT_NAMES[split]}"
    if not root.is_dir():
        raise SkyablateError(
            f"There is no directory {root}. Set data.root to the directory that contains {official_name}, "
            "or run: skyablate data download visdrone"
        )
    pattern = re.compile(rf"(visdrone(\d{{4}})?[-_](det[-_])?)?{_SPLIT_PATTERNS[split]}", re.IGNORECASE)
    if not (matches := _find_subdirectories(root, pattern)):
        message = f"{root} contains no directory {official_name} or {split}."
        if is_split_directory(root):
            raise SplitNotFoundError(f"{message} It is a single split; pass its parent directory.")
        raise SplitNotFoundError(f"{message} Extract that split there.{make_wrong_format_hint(root)}")
    if len(matches) > 1:
        names = " and ".join(directory.name for directory in matches)
        raise SkyablateError(f"{root} contains more than one {split} split: {names}. Move or rename all but one.")
    # "Extract all" nests the archive's directory in another of the same name.
    nested = [] if (matches[0] / "images").is_dir() else _find_subdirectories(matches[0], pattern)
    return nested[0] if len(nested) == 1 else matches[0]


def _find_subdirectories(parent: Path, pattern: re.Pattern[str]) -> list[Path]:
    """Return the subdirectories whose names match `pattern`. A symlink and its target count once."""
    with wrap_os_errors(f"list the directory {parent}"):
        matches = [path for path in sorted(parent.iterdir()) if pattern.fullmatch(path.name) and path.is_dir()]
    return list({path.resolve(): path for path in matches}.values())


def match_text_files(image_paths: Sequence[Path], directory: Path, file_kind: str) -> list[Path]:
    """Return each image's `.txt` file in `directory`. Raise if any is unpaired; `file_kind` is for that message."""
    images = _index_by_stem(image_paths)
    files = pair_by_stem(images, _index_by_stem(list_files(directory, [".txt"])).values())
    if missing := [image for stem, image in images.items() if stem not in files]:
        raise SkyablateError(
            f"{missing[0]} has no {file_kind} file {directory / missing[0].stem}.txt"
            f"{_format_affected_count(len(missing), len(images))}. Add the file, empty if the image has no objects."
        )
    if orphans := [file for stem, file in files.items() if stem not in images]:
        raise SkyablateError(
            f"The {file_kind} file {orphans[0]} has no image in {image_paths[0].parent}"
            f"{_format_affected_count(len(orphans), len(files))}. Add the image or remove the file."
        )
    return [files[stem] for stem in images]


def _index_by_stem(paths: Sequence[Path]) -> dict[str, Path]:
    by_stem: dict[str, Path] = {}
    for path in paths:
        if (first_path := by_stem.setdefault(path.stem, path)) is not path:
            raise SkyablateError(
                f"{first_path} and {path.name} differ only in their extension, and images are paired with text "
                "files by name. Rename or remove one."
            )
    return by_stem


def _format_affected_count(affected_count: int, total_count: int) -> str:
    return f" ({affected_count} of {total_count} are affected)" if affected_count > 1 else ""


def read_rows(path: Path, max_category: int = OTHERS, allow_flipped: bool = False) -> VisDroneRows:
    """Parse and validate a label or result file. Both have the same eight `COLUMNS`.

    With `allow_flipped`, a negative width or height extends a box to the left or up, if that is inside the image.
    """
    # Some official files end every row with a comma.
    stripped = (line.strip().rstrip(", \t") for line in read_text(path).splitlines())
    lines = {number: line for number, line in enumerate(stripped, 1) if line}
    table = _parse_table(list(lines.values()))
    if table is None:
        line_number = next(number for number, line in lines.items() if _parse_table([line]) is None)
        raise SkyablateError(f"{path}, line {line_number}: {_describe_malformed_row(lines[line_number])}")

    sizes, categories = table[:, 2:4], table[:, 5]
    for is_invalid, problem in (
        (~np.isfinite(table), "has a value that is not a finite number. Correct or remove the row."),
        (
            (sizes < 0) & ~(allow_flipped & (table[:, :2] > 0)),
            "has a negative width or height. Correct or remove the row.",
        ),
        (categories != categories.round().clip(0, max_category), f"has an unknown category. {_CATEGORY_HINT}"),
    ):
        if is_invalid.any():
            line_number = list(lines)[is_invalid.nonzero()[0][0]]
            raise SkyablateError(f"{path}, line {line_number}: {quote_value(lines[line_number])} {problem}")
    boxes = np.concatenate([table[:, :2], table[:, :2] + sizes], axis=1)
    return VisDroneRows(boxes, table[:, 4], categories.astype(np.int64), list(lines))


def _parse_table(lines: list[str]) -> NDArray[np.float64] | None:
    """Return an (n, 8) array, or None unless every line has eight numbers."""
    if not lines:
        return np.empty((0, len(COLUMNS)))
    # Spreadsheets save tabs or semicolons. A line that also has commas is left alone: they may be decimal commas.
    csv_lines = [line if "," in line else line.replace("\t", ",").replace(";", ",") for line in lines]
    try:
        table = np.loadtxt(csv_lines, delimiter=",", quotechar='"', comments=None, ndmin=2)
    except ValueError:
        return None
    return table if table.shape == (len(lines), len(COLUMNS)) else None


def _describe_malformed_row(line: str) -> str:
    column_count = line.count(",") + 1
    if column_count == 10:
        problem = "has 10 columns, as in VisDrone's video tasks (VID, MOT). Use the image task, DET."
    elif column_count == 1 and len(line.split()) in (5, 6):
        problem = "looks like YOLO's format. Use files in VisDrone's format, or data=yolo."
    elif column_count != len(COLUMNS):
        problem = f"has {column_count} column{'s' if column_count > 1 else ''}."
    else:
        problem = "has a value that is not a number."
    return f"{quote_value(line)} {problem} A row is 8 comma-separated numbers: {','.join(COLUMNS)}."
