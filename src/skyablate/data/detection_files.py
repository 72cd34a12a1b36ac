"""Read and write detections: VisDrone's submission format and a run's `.npz` file. `read_detections` reads any."""

import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from skyablate.data.images import list_files
from skyablate.data.json_results import read_json_detections
from skyablate.data.readers.text import read_head
from skyablate.data.readers.visdrone import IGNORED_REGION, OTHERS, match_text_files, read_rows
from skyablate.data.yolo_results import has_yolo_results, read_yolo_detections
from skyablate.errors import SkyablateError
from skyablate.records import Detections, Split
from skyablate.utils.files import atomic_directory, atomic_write, is_partially_replaced

_NPZ_KEYS = ("classes", "images", "counts", "boxes", "scores", "labels")
_SUBMISSION_ROW = re.compile(rb"(-?\d+\.\d{4},){4}[^,]+,\d+,-1,-1\n")  # as `write_visdrone_detections` formats it


def read_detections(
    path: Path, split: Split, first_class: int | None = None, detector_classes: Mapping[int, str] | None = None
) -> list[Detections]:
    """Read one `Detections` per record of `split` from a directory of VisDrone or YOLO results, JSON or an `.npz`.

    `first_class` and `detector_classes` define the class ids of JSON and YOLO results, as in `read_json_detections`.
    """
    if path.is_dir():
        if is_partially_replaced(path):
            raise SkyablateError(f"{path} is incomplete: the command that wrote it did not finish. Repeat it.")
        if has_yolo_results(path):
            return read_yolo_detections(path, split, first_class, detector_classes)
        return read_visdrone_detections(path, split)
    if path.suffix.lower() == ".json":
        return read_json_detections(path, split, first_class, detector_classes)
    arrays = _load_arrays(path)
    if (class_names := tuple(arrays["classes"].tolist())) != split.classes:
        raise SkyablateError(
            f"{path} has the classes {', '.join(class_names)}, but the dataset has "
            f"{', '.join(split.classes)}. Pass the dataset that the run was scored on."
        )
    offsets = np.cumsum(arrays["counts"])[:-1]
    dtypes = {"boxes": np.float64, "scores": np.float64, "labels": np.int64}
    columns = (np.split(arrays[key].astype(dtype), offsets) for key, dtype in dtypes.items())
    by_image = dict(zip(arrays["images"].tolist(), map(Detections, *columns), strict=True))
    image_names = [record.name for record in split.records]
    if unmatched := sorted(by_image.keys() ^ set(image_names)):
        raise SkyablateError(
            f"{path} covers {len(by_image)} images and the split '{split.name}' has {len(image_names)}; "
            f"{unmatched[0]} is in only one of them. Pass the split that the run was scored on."
        )
    return [by_image[name] for name in image_names]


def save_detections(path: Path, split: Split, detections: Sequence[Detections]) -> None:
    """Save the detections of a whole split losslessly in one `.npz` file, without pickle."""
    counts = [len(image_detections.scores) for _, image_detections in zip(split.records, detections, strict=True)]
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(
            file,
            classes=np.array(split.classes, dtype=str),
            images=np.array([record.name for record in split.records], dtype=str),
            counts=np.array(counts, dtype=np.int64),
            boxes=_downcast_if_exact(np.concatenate([image_detections.boxes for image_detections in detections])),
            scores=_downcast_if_exact(np.concatenate([image_detections.scores for image_detections in detections])),
            labels=np.concatenate([image_detections.labels for image_detections in detections]).astype(np.int32),
        )


def read_class_and_image_names(path: Path) -> tuple[tuple[str, ...], list[str]]:
    arrays = _load_arrays(path)
    return tuple(arrays["classes"].tolist()), arrays["images"].tolist()


def _downcast_if_exact(values: NDArray[np.float64]) -> NDArray[np.floating]:
    """Convert to float32 if that is lossless, as it is for the unmodified outputs of a network."""
    downcast = values.astype(np.float32)
    return downcast if np.array_equal(downcast, values) else values


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {key: archive[key] for key in _NPZ_KEYS}
    except OSError as error:
        raise SkyablateError(f"Cannot read detections from {path}: {error.strerror}.") from error
    except (BadZipFile, EOFError, KeyError, ValueError, zlib.error) as error:
        raise SkyablateError(
            f"{path} is not a run's detections file, or is corrupt. Pass a run's detections.npz, "
            "a COCO results file that ends in .json, or a directory of VisDrone or YOLO result files."
        ) from error


def read_visdrone_detections(directory: Path, split: Split) -> list[Detections]:
    """Read one result file per record. Rows keep their order, on which the official detection limits depend."""
    paths = match_text_files([record.image.path for record in split.records], Path(directory), "result")
    return [_read_result_file(path, len(split.classes)) for path in paths]


def validate_submission_directory(directory: Path, split: Split) -> None:
    """Raise if a submission would overwrite anything but an earlier one. Label files have the same names."""
    resolved = directory.resolve()
    if resolved.name in ("annotations", "images", "labels") and (resolved.parent / "images").is_dir():
        raise SkyablateError(f"{directory} is part of a dataset, which is never modified. Pass another directory.")
    if directory.exists() and not directory.is_dir():
        raise SkyablateError(f"{directory} is a file, but a submission is a directory. Pass another path.")
    for path in (directory / f"{record.name}.txt" for record in split.records):
        content = path.read_bytes() if path.is_file() else b""
        if content.strip() and not (content.rstrip().endswith(b",-1,-1") or _SUBMISSION_ROW.match(content)):
            raise SkyablateError(f"{path} is not a submission file, and would be lost. Pass another directory.")


def write_visdrone_detections(directory: Path, split: Split, detections: Sequence[Detections]) -> None:
    """Write a submission: one file per image, even without detections. It replaces an earlier submission whole."""
    validate_submission_directory(directory, split)
    with atomic_directory(directory, _list_obsolete_files(directory, split)) as temporary_directory:
        for record, image_detections in zip(split.records, detections, strict=True):
            text = _format_result_file(image_detections)
            (temporary_directory / f"{record.name}.txt").write_text(text, encoding="utf-8", newline="\n")


def _list_obsolete_files(directory: Path, split: Split) -> list[Path]:
    """Return the files that an earlier submission in `directory` has for images outside `split`."""
    names = {record.name for record in split.records}
    files = list_files(directory, [".txt"]) if directory.is_dir() else []
    heads = {file: read_head(file) for file in files if file.stem not in names}
    with_rows = [file for file, head in heads.items() if _SUBMISSION_ROW.match(head)]
    return [*with_rows, *(file for file, head in heads.items() if with_rows and not head)]


def _format_result_file(detections: Detections) -> str:
    """Format the rows by descending score. Nine significant digits distinguish any two float32 scores."""
    table = np.column_stack([detections.boxes, detections.scores, detections.labels + 1])
    return "".join(
        f"{x1:.4f},{y1:.4f},{x2 - x1:.4f},{y2 - y1:.4f},{score:.9g},{category:.0f},-1,-1\n"
        for x1, y1, x2, y2, score, category in table[np.argsort(-detections.scores, kind="stable")].tolist()
    )


def _read_result_file(path: Path, num_classes: int) -> Detections:
    rows = read_rows(path, max(num_classes, OTHERS))
    # Raise instead of dropping the rows: with 0-based classes, every other label would be off by one.
    if (zero_indices := np.flatnonzero(rows.categories == IGNORED_REGION)).size:
        raise SkyablateError(
            f"{path}, line {rows.line_numbers[zero_indices[0]]}: a detection cannot have category 0, which marks "
            "ignored regions. If your classes are 0-based, add 1 to each; otherwise remove these rows."
        )
    # VisDrone's category "others" is never scored, but a dataset with more classes needs its number.
    is_scored = (rows.categories != OTHERS) | (num_classes >= OTHERS)
    return Detections(rows.boxes[is_scored], rows.scores[is_scored], rows.categories[is_scored] - 1)
