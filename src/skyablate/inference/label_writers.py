"""Write detections as YOLO or COCO datasets, for pre-labeling in CVAT or Label Studio."""

import json
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from skyablate.errors import SkyablateError, collapse_whitespace, format_suggestion
from skyablate.inference.sources import Source
from skyablate.records import Detections
from skyablate.utils.files import hash_file

# Lists the digests of a dataset's files, so that labels which the user has corrected since are never replaced.
DIGESTS_FILE = ".skyablate-digests.json"


class LabeledImage(NamedTuple):
    source: Source
    size: tuple[int, int]  # the upright width and height
    detections: Detections


def check_label_outputs(label_formats: Sequence[str], sources: Sequence[Source], output_directory: Path) -> None:
    """Raise if `sources` cannot be written in `label_formats`, or if that would replace a file of the user's."""
    names = [source.name for source in sources if not source.is_video]
    for label_format in label_formats:
        if label_format not in _WRITERS:
            suggestion = format_suggestion(label_format, _WRITERS)
            raise SkyablateError(f"--format must be {' or '.join(_WRITERS)}, not '{label_format}'.{suggestion}")
        directory = output_directory / label_format
        digests = _read_digests(directory)
        for path in list_label_files(directory):
            if not path.is_symlink() and digests.get(path.relative_to(directory).as_posix()) != hash_file(path):
                raise SkyablateError(f"{path} was edited or added after `predict`. Move it, or choose another --out.")
    name_by_label_file: dict[str, str] = {}
    for name in names if "yolo" in label_formats else ():
        if (other_name := name_by_label_file.setdefault(_get_label_name(name).casefold(), name)) != name:
            raise SkyablateError(f"{other_name} and {name} would share a YOLO label file. Rename one, or use coco.")


def list_label_files(directory: Path) -> list[Path]:
    return [path for path in directory.rglob("[!.]*") if not path.is_dir()]


def write_frame(directories: Sequence[Path], video: Source, index: int, jpeg: bytes) -> Source:
    """Write frame `index` of `video` into each dataset of `directories`, under the name that CVAT gives a frame."""
    name = f"{video.name}/frame_{index:06d}.jpg"
    for directory in directories:
        (path := directory / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg)
    return Source(video.path, name, None)


def write_labels(label_format: str, directory: Path, images: Sequence[LabeledImage], classes: Sequence[str]) -> None:
    """Write a dataset to `directory`. Its `images` has links to the original files, and the frames of `write_frame`."""
    directory.mkdir(exist_ok=True)
    for image in (image for image in images if not image.source.is_video):
        (link := directory / "images" / image.source.name).parent.mkdir(parents=True, exist_ok=True)
        try:
            link.symlink_to(image.source.path.resolve())
        except OSError:  # exFAT has no symbolic links, and Windows needs a privilege for them
            shutil.copyfile(image.source.path, link)
    _WRITERS[label_format](directory, images, classes)
    files = [path for path in list_label_files(directory) if not path.is_symlink()]
    digests = {path.relative_to(directory).as_posix(): hash_file(path) for path in files}
    (directory / DIGESTS_FILE).write_text(json.dumps(digests), encoding="utf-8")


def _write_yolo(directory: Path, images: Sequence[LabeledImage], classes: Sequence[str]) -> None:
    """Write Label Studio's layout, and the same labels as an archive in CVAT's format `YOLO 1.1`."""
    class_list = "".join(f"{collapse_whitespace(name)}\n" for name in classes)
    (directory / "classes.txt").write_text(class_list, encoding="utf-8")
    with zipfile.ZipFile(directory / "cvat.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("obj.names", class_list)
        archive.writestr("obj.data", f"classes = {len(classes)}\nnames = obj.names\ntrain = train.txt\n")
        archive.writestr("train.txt", "".join(f"obj_train_data/{_to_utf8(image.source.name)}\n" for image in images))
        for image in images:
            name, text = _get_label_name(image.source.name), "".join(_format_yolo_rows(image))
            (path := directory / "labels" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
            archive.writestr(f"obj_train_data/{_to_utf8(name)}", text)


def _format_yolo_rows(image: LabeledImage) -> Iterator[str]:
    """Yield `class x y width height`. There is no score, because CVAT rejects a sixth column."""
    corners = image.detections.boxes.reshape(-1, 2, 2) / image.size
    rows = np.hstack([corners.mean(axis=1), corners[:, 1] - corners[:, 0]])
    for label, row in zip(image.detections.labels.tolist(), rows.tolist(), strict=True):
        yield f"{label} {' '.join(f'{value:.8f}' for value in row)}\n"


def _write_coco(directory: Path, images: Sequence[LabeledImage], classes: Sequence[str]) -> None:
    """Ids start at 1, because CVAT reads category 0 as no label. It also requires the key `segmentation`."""
    image_entries = []
    annotations: list[dict[str, object]] = []
    for image_id, (source, (width, height), detections) in enumerate(images, 1):
        image_entries.append({"id": image_id, "file_name": source.name, "width": width, "height": height})
        corners = detections.boxes.round(2)
        boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).round(2).tolist()
        for label, score, box in zip(
            detections.labels.tolist(), detections.scores.round(5).tolist(), boxes, strict=True
        ):
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label + 1}
            area = round(box[2] * box[3], 4)
            annotations.append({**ids, "bbox": box, "area": area, "segmentation": [], "iscrowd": 0, "score": score})
    categories = [{"id": index, "name": name, "supercategory": ""} for index, name in enumerate(classes, 1)]
    document = {
        "info": {},
        "licenses": [],
        "categories": categories,
        "images": image_entries,
        "annotations": annotations,
    }
    (directory / "annotations.json").write_text(json.dumps(document), encoding="utf-8")


def _get_label_name(image_name: str) -> str:
    return PurePosixPath(image_name).with_suffix(".txt").as_posix()


def _to_utf8(name: str) -> str:
    return name.encode(errors="replace").decode()


def _read_digests(directory: Path) -> dict[str, str]:
    try:
        return dict(json.loads((directory / DIGESTS_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


_WRITERS = {"yolo": _write_yolo, "coco": _write_coco}
