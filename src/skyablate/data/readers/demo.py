"""The built-in demo dataset: synthetic aerial scenes, generated into the cache on first use."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image

from skyablate.data.images import describe_images
from skyablate.data.synthetic import CLASS_NAMES, OBJECT_SCALE, RENDERER_REVISION
from skyablate.errors import SkyablateError, format_suggestion
from skyablate.records import Record, Split
from skyablate.utils.files import atomic_write, get_cache_directory, write_text

LABEL_FILE = "labels.json"
JPEG_QUALITY = 92

# By image file name, a row of [left, top, right, bottom, label] for each object.
Annotations = dict[str, list[list[int]]]


def read(split: str, scenes: Mapping[str, int]) -> Split:
    """Return the split named `split`, with `scenes[split]` scenes. A scene depends only on its split and index."""
    scene_count = _get_scene_count(split, scenes)
    directory = get_cache_directory() / "demo" / f"r{RENDERER_REVISION}-x{OBJECT_SCALE:g}-{split}-{scene_count}"
    annotations = _load_annotations(directory) or _generate_split_with_lock(directory, split, scene_count)
    records = []
    for image in describe_images([directory / file_name for file_name in annotations]):
        rows = np.array(annotations[image.path.name], np.int64).reshape(-1, 5)
        records.append(Record(image, rows[:, :4].astype(np.float64), rows[:, 4], np.empty((0, 4))))
    return Split(split, CLASS_NAMES, tuple(records))


def _get_scene_count(split: str, scenes: Mapping[str, int]) -> int:
    if split not in scenes:
        raise SkyablateError(
            f"The demo data has no split '{split}'; it has {', '.join(scenes) or 'none'}."
            + format_suggestion(split, scenes)
        )
    scene_count = scenes[split]
    if isinstance(scene_count, bool) or not isinstance(scene_count, int) or scene_count < 1:
        raise SkyablateError(f"data.scenes.{split} must be a positive integer, not {scene_count!r}.")
    return scene_count


def _load_annotations(directory: Path) -> Annotations | None:
    """Return the annotations, or None if their file, which is written last, or any image is missing."""
    try:
        annotations: Annotations = json.loads((directory / LABEL_FILE).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None
    return annotations if all((directory / file_name).is_file() for file_name in annotations) else None


def _generate_split_with_lock(directory: Path, split: str, scene_count: int) -> Annotations:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_name(f"{directory.name}.lock")):
            # Another process may have generated the split while this one waited for the lock.
            return _load_annotations(directory) or _generate_split(directory, split, scene_count)
    except OSError as error:
        raise SkyablateError(
            f"Cannot write the demo scenes to {directory}: {error.strerror or error}. "
            "Set SKYABLATE_CACHE to a writable directory."
        ) from error


def _generate_split(directory: Path, split: str, scene_count: int) -> Annotations:
    # Imported lazily, so that reading a cached split does not import OpenCV.
    from skyablate.data.synthetic.scene import generate_scene

    annotations: Annotations = {}
    for index in range(scene_count):
        scene = generate_scene(split, index)
        # As in VisDrone, the prefix before the first underscore identifies the sequence.
        file_name = f"{split.replace('_', '-')}{index:05d}_00000.jpg"
        with atomic_write(directory / file_name) as temporary_path:
            # No chroma subsampling, because color is what distinguishes the smallest objects.
            Image.fromarray(scene.image).save(temporary_path, quality=JPEG_QUALITY, subsampling=0)
        annotations[file_name] = np.column_stack([scene.boxes, scene.labels]).astype(np.int64).tolist()
    write_text(directory / LABEL_FILE, json.dumps(annotations))
    return annotations
