"""Read another tool's detections for a study's split, whose images and classes are fixed by the study."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from skyablate.data.detection_files import read_class_and_image_names, read_detections
from skyablate.data.images import list_files
from skyablate.data.labels import DROPPED_LABEL
from skyablate.data.readers.paths import resolve_root
from skyablate.data.scoring_inputs import list_dataset, read_yolo_class_names, resolve_detections_path
from skyablate.errors import SkyablateError
from skyablate.records import Detections, Split
from skyablate.utils.files import hash_file


def hash_detections(path: Path) -> str:
    """Return a digest of the content of the detections file or directory `path`, which ignores its location."""
    path = resolve_detections_path(path)
    if not path.is_dir():
        return hash_file(path)
    file_digests = [(file.name, hash_file(file)) for file in sorted(list_files(path, [".txt"]))]
    return hashlib.sha256(repr([file_digests, read_yolo_class_names(path)]).encode()).hexdigest()


def read_label_classes(data_format: str, data: Mapping[str, Any]) -> dict[int, str] | None:
    """Return the class names by their ids in the labels of the config `data`, with the don't-care classes.

    The result is empty if the ids are the indices of the split's classes, and None if the dataset defines no order.
    """
    if data_format not in ("yolo", "voc") or data.get("names"):
        return {}
    listing = list_dataset(data_format, resolve_root(Path(data["root"])), read_images=False)
    return dict(zip(listing.label_ids, listing.label_names, strict=False)) if listing.has_class_order else None


def read_external_detections(
    path: Path,
    split: Split,
    *,
    class_names: Sequence[str] = (),
    first_class: int | None = None,
    label_classes: Mapping[int, str] | None = None,
    members_by_class: Mapping[str, Sequence[str]] | None = None,
) -> list[Detections]:
    """Read one `Detections` per record of `split`, labeled with its classes. Other classes' detections are dropped.

    `class_names` are the detector's, in its order. The default is those that `path` declares, or else `label_classes`,
    or else those of `split`. `members_by_class` is the `classes.merge` that was applied to `split`.
    """
    path = resolve_detections_path(path)
    if path.is_dir():
        class_names = class_names or read_yolo_class_names(path)
    elif path.suffix.lower() != ".json":
        class_names, _ = read_class_and_image_names(path)
    if not class_names:
        if members_by_class:
            raise SkyablateError(
                f"the study merges classes, so the class ids in {path} are ambiguous. List the detector's class names "
                "in the row's `classes`."
            )
        return read_detections(path, split, first_class, label_classes)

    merged_names = {member: name for name, members in (members_by_class or {}).items() for member in members}
    target_names = [merged_names.get(name, name) for name in class_names]
    labels = np.unique(np.concatenate([record.labels for record in split.records]))
    if missing_names := [split.classes[label] for label in labels if split.classes[label] not in target_names]:
        raise SkyablateError(f"{path} has the classes {', '.join(class_names)}, which lack '{missing_names[0]}'.")
    label_map = np.array(
        [split.classes.index(name) if name in split.classes else DROPPED_LABEL for name in target_names]
    )
    detector_split = replace(split, classes=tuple(class_names))
    relabeled = []
    for detections in read_detections(path, detector_split, first_class, dict(enumerate(class_names))):
        if (detections.labels >= len(class_names)).any():
            raise SkyablateError(f"{path} has category {detections.labels.max() + 1}, but {len(class_names)} classes.")
        keep = (labels := label_map[detections.labels]) != DROPPED_LABEL
        relabeled.append(Detections(detections.boxes[keep], detections.scores[keep], labels[keep]))
    return relabeled
