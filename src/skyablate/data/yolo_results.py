"""Read the text files that YOLOv5 and Ultralytics write with `--save-txt --save-conf`."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from skyablate.data.images import list_files
from skyablate.data.json_results import UNSCORED_LABEL, build_label_lookup
from skyablate.data.readers import yolo
from skyablate.data.readers.paths import pair_by_stem
from skyablate.data.readers.text import quote_value, read_lines
from skyablate.data.readers.visdrone import COLUMNS
from skyablate.errors import SkyablateError
from skyablate.records import Detections, Split

_ROW_HINT = "A row is a class index, then center x, center y, width, height and confidence in [0, 1]."


def list_result_files(directory: Path) -> list[Path]:
    return [file for file in list_files(directory, [".txt"]) if not yolo.is_metadata_file(file.name)]


def has_yolo_results(directory: Path) -> bool:
    """Return whether the first row in `directory` is in YOLO's format, and not in VisDrone's."""
    rows = (line.split() for file in list_result_files(directory) for line in read_lines(file).values())
    tokens = next(rows, [])
    return len(tokens) >= 5 and len(tokens) != len(COLUMNS) and not {",", ";"} & set(tokens[0])


def read_yolo_detections(
    directory: Path, split: Split, first_class: int | None = None, detector_classes: Mapping[int, str] | None = None
) -> list[Detections]:
    """Read one `Detections` per record, by descending score. An image without a file has no detections.

    `detector_classes` has the class names by the detector's 0-based index, and defaults to the split's.
    """
    stems, files = {record.image.path.stem for record in split.records}, list_files(directory, [".txt"])
    file_by_stem = pair_by_stem(stems, files)
    unpaired = (file for stem, file in file_by_stem.items() if stem not in stems)
    if orphans := [file for file in unpaired if not yolo.is_metadata_file(file.name)]:
        raise SkyablateError(
            f"The result file {orphans[0]} has no image in the split '{split.name}' ({len(orphans):,} of "
            f"{len(files):,} files have none). Pass the split that was predicted, or remove the file."
        )
    classes = detector_classes or dict(enumerate(split.classes))
    find_label = build_label_lookup(split, {index + (first_class or 0): name for index, name in classes.items()})
    detections = []
    for record in split.records:
        file = file_by_stem.get(record.image.path.stem)
        if file and record.long_name:
            raise SkyablateError(
                f"{file} matches several images, such as {record.image.path}. Make their names unique."
            )
        table = np.array(_read_rows(file, find_label) if file else [], float).reshape(-1, 6)
        table = table[table[:, 0] != UNSCORED_LABEL]
        table = table[np.argsort(-table[:, 5], kind="stable")]  # YOLOv5 writes the best detection last
        boxes = table[:, 1:5] @ yolo.CXCYWH_TO_XYXY * (record.image.size * 2)
        detections.append(Detections(boxes, table[:, 5], table[:, 0].astype(np.int64)))
    return detections


def _read_rows(path: Path, find_label: Callable[[int], int]) -> list[list[float]]:
    """Return [label, center x, center y, width, height, score] for each line."""
    rows = []
    for line_number, line in read_lines(path).items():
        tokens = line.split()
        if len(tokens) % 2 and len(tokens) > 5 and tokens[-1].isdecimal():
            tokens.pop()  # a track id
        try:
            if len(tokens) % 2 and len(tokens) >= 5:
                raise ValueError("has no confidence; predict with --save-conf or save_conf=True")
            score = yolo.parse_numbers(tokens)[-1]
            if len(tokens) < 6:
                raise ValueError("has too few values")
            label, *box = yolo.parse_row(tokens[:-1])
            if not 0 <= score <= 1 or min(box[2:]) < 0:
                raise ValueError("has a negative size" if min(box[2:]) < 0 else "has a confidence outside [0, 1]")
        except ValueError as error:
            raise SkyablateError(f"{path}, line {line_number}: {quote_value(line)} {error}. {_ROW_HINT}") from None
        try:
            rows.append([find_label(int(label)), *box, score])
        except ValueError as error:
            raise SkyablateError(f"{path}, line {line_number} {error}. --classes lists the detector's.") from None
    return rows
