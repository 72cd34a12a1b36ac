"""COCO: one JSON file per split, with the images in the same or a separate directory."""

import codecs
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from skyablate.data.file_cache import cache_by_file_stamp
from skyablate.data.readers import paths
from skyablate.data.readers.geometry import enclose_rotated_box
from skyablate.data.readers.listing import DEFAULT_SPLIT_BY, DEFAULT_VAL_FRACTION, DatasetListing, LabelEntry, Subset
from skyablate.data.readers.paths import UNSPLIT, ImageIndex, get_basename, get_dirname, get_stem, infer_split
from skyablate.data.readers.text import quote_value, read_head, read_text
from skyablate.errors import SkyablateError
from skyablate.records import Boxes, CocoId, Labels, Split

T = TypeVar("T")
JsonObject = dict[str, Any]

_LIST_KEY_PATTERN = re.compile(rb'"(images|annotations?|categories)"\s*:\s*\[')
_POLYGON_PATTERN = re.compile(r'"segmentation"\s*:\s*\[[^"{}]*\]')
_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_", "labels_")
_FLAG_VALUES = {None: False, 0: False, "0": False, 1: True, "1": True}


class _CocoImage(NamedTuple):
    id: CocoId
    file: str
    size: tuple[int, int] | None


@dataclass(frozen=True)
class _CocoDocument:
    """One annotation file, as flat arrays."""

    images: list[_CocoImage]
    categories: dict[CocoId, str]  # by ascending id
    unused_supercategories: set[CocoId]  # Roboflow lists the project as the supercategory of the real ones
    offsets: Labels  # (image_count + 1,): image i has the annotations offsets[i]:offsets[i + 1]
    boxes: Boxes  # (n, 4), xyxy
    labels: Labels  # (n,), indices into `categories`
    is_crowd: NDArray[np.bool_]  # (n,)
    areas: NDArray[np.float64]  # (n,), NaN where it equals the box's area

    @property
    def used_categories(self) -> dict[CocoId, str]:
        return {key: name for key, name in self.categories.items() if key not in self.unused_supercategories}


def read(
    split: str,
    root: str,
    val_share: float = DEFAULT_VAL_FRACTION,
    split_seed: int = 0,
    split_by: str = DEFAULT_SPLIT_BY,
) -> Split:
    """Read `split` from `root`, which is the dataset's directory or one JSON file."""
    return list_dataset(paths.resolve_root(root)).build_split(split, val_share, split_seed, split_by)


def is_coco_file(path: Path) -> bool:
    head = read_head(path)
    keys = set(_LIST_KEY_PATTERN.findall(head))
    if keys == {b"categories"} and len(head) == path.stat().st_size:  # notes.json of Label Studio's YOLO export
        return False
    return bool(keys) and head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")


def list_dataset(root: Path, read_images: bool = True) -> DatasetListing:
    """Find and parse the annotation file of each split. With `read_images=False`, the images need not exist."""
    if root.is_file():
        directory = root.parent.parent if root.parent.name.lower().startswith("annotation") else root.parent
        files = paths.list_files_recursively(directory) if read_images else []
        candidates = [root.relative_to(directory).as_posix()]
    else:
        directory, files = root, paths.list_files_recursively(root)
        candidates = _find_annotation_files(root, files)
    by_split: dict[str, dict[str, _CocoDocument]] = defaultdict(dict)
    for file in candidates:
        if document := _read_document(directory / file):
            by_split[_infer_file_split(file)][file] = document
    if not by_split:
        raise SkyablateError(
            f"{root} contains no COCO data: JSON with the lists images, annotations and categories."
            + paths.make_wrong_format_hint(root)
        )
    for split, documents in by_split.items():
        if len(documents) > 1 and (split != UNSPLIT or len(by_split) == 1):
            first, second, *_ = documents
            raise SkyablateError(
                f"Both {directory / first} and {directory / second} could be the labels"
                f"{'' if split == UNSPLIT else f' of {split}'}. Move one, or set data.root to one."
            )
    splits = [split for split in ("train", "trainval", "val", "test", UNSPLIT) if split in by_split]
    selected = {split: next(iter(by_split[split].items())) for split in splits}
    # Categories are joined by name, because separately exported files may number them differently.
    class_sources = [document for split, (_, document) in selected.items() if split != UNSPLIT or "train" not in splits]
    names = list(dict.fromkeys(name for document in class_sources for name in document.used_categories.values()))
    image_index = ImageIndex(directory, files) if read_images else None
    readers = {split: partial(_build_subset, directory, *selected[split], names, image_index) for split in splits}
    return DatasetListing(root, names, readers, read_images=read_images)


def _find_annotation_files(root: Path, files: Sequence[str]) -> list[str]:
    # A file that is named for a split is parsed regardless of its content, so that corruption is reported.
    candidates = [
        file
        for file in paths.filter_by_suffix(".json", files)
        if infer_split(get_basename(file)) != UNSPLIT or file.endswith(".coco.json") or is_coco_file(root / file)
    ]
    return [file for file in candidates if not get_basename(file).startswith(_OTHER_TASK_PREFIXES)] or candidates


def _infer_file_split(file: str) -> str:
    return infer_split(f"{get_basename(file)} {get_dirname(file)}")


def _build_subset(
    directory: Path, file: str, document: _CocoDocument, class_names: list[str], image_index: ImageIndex | None
) -> Subset:
    path, class_indices = directory / file, {name: index for index, name in enumerate(class_names)}
    labels = np.array([class_indices.get(name, 0) for name in document.categories.values()], np.int64)[document.labels]
    has_area = ~np.isnan(document.areas)
    areas = np.where(has_area, document.areas, abs(document.boxes[:, 2:] - document.boxes[:, :2]).round(9).prod(axis=1))
    entries: dict[str, LabelEntry] = {}
    for image, rows in zip(document.images, map(slice, document.offsets[:-1], document.offsets[1:]), strict=True):
        image_file = _find_image_file(image_index, file, image) if image_index else image.file
        if image_file in entries:
            raise SkyablateError(
                f"{path} lists {directory / image_file} twice, as ids {entries[image_file].coco_id} and {image.id}."
            )
        entries[image_file] = LabelEntry(
            directory / image_file,
            path,
            document.boxes[rows],
            labels[rows],
            document.is_crowd[rows],
            declared_size=image.size,
            areas=areas[rows] if has_area[rows].any() else None,
            coco_id=image.id,
        )
    return Subset(list(entries.values()), coco_categories=document.used_categories)


def _find_image_file(image_index: ImageIndex, file: str, image: _CocoImage) -> str:
    """Locate `image`. The directories in its `file_name` are only a hint: Label Studio writes its server's paths."""
    # In COCO's and CVAT's layouts, annotations/instances_val.json refers to val/ or images/val/.
    subset_name = get_stem(file).removeprefix("instances_")
    for directory in (get_dirname(file), subset_name, f"images/{subset_name}", "images", ""):
        if (candidate := f"{directory}/{image.file}".lstrip("/")) in image_index:
            return candidate
    context = f"{image_index.root / file}: the image {quote_value(image.file)} (id {image.id})"
    stem = get_stem(image.file) or get_basename(image.file)
    if match := image_index.find_image(get_dirname(file), stem, context, image.file, _infer_file_split(file)):
        return match
    if (external_path := image_index.root / get_dirname(file) / image.file).is_file():
        return str(external_path)
    if match := image_index.find_respelled_image(get_dirname(file), image.file, context, _infer_file_split(file)):
        return match
    raise SkyablateError(f"{context} is not under {image_index.root}.")


def load_json(path: Path) -> Any:
    """Parse a JSON file without its polygons, which can be 90% of its size, parse time and memory."""
    text = read_text(path)
    with suppress(ValueError, RecursionError):
        return json.loads(_POLYGON_PATTERN.sub('"segmentation":0', text))
    try:
        return json.loads(text)  # parse the unmodified text for the error's location
    except json.JSONDecodeError as error:
        location = f"line {error.lineno}, column {error.colno}"
        raise SkyablateError(f"{path}, {location}: the JSON is invalid or truncated ({error.msg}).") from None
    except (ValueError, RecursionError):
        raise SkyablateError(f"{path} is nested too deeply, or has too long a number, to be COCO JSON.") from None


@cache_by_file_stamp
def _read_document(path: Path) -> _CocoDocument | None:
    """Parse an annotation file. Return None if the JSON is not COCO."""
    content = load_json(path)
    if not isinstance(content, dict) or not content.keys() & {"images", "annotations"}:
        return None
    images = parse_items(path, "images", content.get("images"), _parse_image)
    categories = parse_items(path, "categories", content.get("categories"), _parse_category)
    categories.sort(key=lambda category: (isinstance(category[0], str), category[0]))
    image_indices, category_indices = _index_by_id(path, "images", images), _index_by_id(path, "categories", categories)

    def parse_annotation(item: JsonObject) -> tuple[float, ...]:
        image_index = _look_up_id(image_indices, item, "image_id", "images")
        label = _look_up_id(category_indices, item, "category_id", "categories")
        # Converters from VOC and VisDrone write `ignore` for the objects that those formats do not score.
        is_crowd, area = _parse_flag(item, "iscrowd") | _parse_flag(item, "ignore"), item.get("area")
        return (
            image_index,
            label,
            is_crowd,
            area if isinstance(area, int | float) else math.nan,
            *_parse_label_box(item),
        )

    key = "annotation" if "annotation" in content and "annotations" not in content else "annotations"  # for HIT-UAV
    # Only a test set, whose labels are withheld, may lack the key.
    items = content.get(key, [] if "test" in path.name.lower() else None)
    table = np.array(parse_items(path, key, items, parse_annotation), float).reshape(-1, 8)
    table = table[np.argsort(table[:, 0], kind="stable")]
    labels, areas, top_left, sizes = table[:, 1].astype(np.int64), table[:, 3], table[:, 4:6], table[:, 6:]
    is_mask_area = np.isfinite(areas) & (areas > 0) & ~np.isclose(areas, abs(sizes.prod(axis=1)), rtol=1e-9)

    names, used_labels = dict(categories), set(np.unique(labels).tolist())
    supercategories = {str(item.get("supercategory")) for item in content["categories"]}
    root_ids = [parse_id(item["id"]) for item in content["categories"] if item.get("supercategory") == "none"]
    return _CocoDocument(
        images,
        names,
        {key for key in root_ids if names[key] in supercategories and category_indices[key] not in used_labels},
        np.searchsorted(table[:, 0], np.arange(len(images) + 1)),
        np.hstack([top_left, top_left + sizes]),
        labels,
        table[:, 2] == 1,
        np.where(is_mask_area, areas, np.nan),
    )


def parse_items(path: Path, key: str, items: Any, parse: Callable[[JsonObject], T]) -> list[T]:
    """Apply `parse` to `items`. An error gives the item's index and id, because most COCO files are a single line."""
    if not isinstance(items, list):
        raise SkyablateError(f"{path} has no list '{key}'.")
    parsed: list[T] = []
    try:
        for item in items:
            parsed.append(parse(item))
        return parsed
    except KeyError as error:
        problem = f"has no {error}"
    except ValueError as error:
        problem = str(error)
    except (TypeError, AttributeError, OverflowError):
        problem = f"is malformed: {quote_value(json.dumps(item, ensure_ascii=False))}"
    id_text = f" (id {item['id']})" if isinstance(item, dict) and "id" in item else ""
    raise SkyablateError(f"{path}: {key}[{len(parsed)}]{id_text} {problem}.")


def parse_id(value: Any) -> CocoId:
    """Normalize an id, so that 3, 3.0 and "3" are equal."""
    if isinstance(value, str):
        return int(value) if value.isdecimal() and len(value) < 20 else value
    if isinstance(value, bool) or not isinstance(value, int | float) or value % 1:
        raise ValueError(f"has {quote_value(value)} for an id, which must be an integer or a string")
    return int(value)


def parse_box(item: JsonObject, key: str = "bbox", allow_flipped: bool = False) -> tuple[float, float, float, float]:
    """With `allow_flipped`, a negative width or height extends the box to the left or up."""
    box = item[key]
    try:
        x, y, width, height = map(float, box if isinstance(box, list) else ())
    except (TypeError, ValueError):
        raise ValueError(f"has {quote_value(box)} for {key}, which must be four numbers") from None
    # A box cannot be drawn to the left of x = 0, so that is a placeholder such as [-1, -1, -1, -1].
    has_size = (width >= 0 or (allow_flipped and x > 0)) and (height >= 0 or (allow_flipped and y > 0))
    if not (has_size and math.isfinite(x + y + width + height)):
        raise ValueError(f"has {quote_value(box)} for {key}, which must be finite, with no negative width or height")
    return x, y, width, height


def _parse_label_box(item: JsonObject) -> tuple[float, float, float, float]:
    """Return xywh. CVAT writes a rotated box as the unrotated one, with the angle in degrees as an attribute."""
    x, y, width, height = parse_box(item, allow_flipped=True)
    degrees = 0.0
    if "attributes" in item:
        with suppress(KeyError, TypeError, ValueError):  # the attributes are the user's own
            degrees = float(item["attributes"]["rotation"])
    if not degrees % 180 > 0:
        return x, y, width, height
    left, top, right, bottom = enclose_rotated_box(x + width / 2, y + height / 2, width, height, math.radians(degrees))
    return left, top, right - left, bottom - top


def _parse_flag(item: JsonObject, key: str) -> bool:
    if (value := item.get(key)) not in _FLAG_VALUES:
        raise ValueError(f"has {quote_value(value)} for {key}, which must be 0 or 1")
    return _FLAG_VALUES[value]


def _parse_image(item: JsonObject) -> _CocoImage:
    file = item["filename" if "filename" in item and "file_name" not in item else "file_name"]
    size = None
    with suppress(KeyError, TypeError, ValueError, OverflowError):  # the size is optional, and only validated
        size = round(float(item["width"])), round(float(item["height"]))
    return _CocoImage(parse_id(item["id"]), file.replace("\\", "/"), size if size and min(size) > 0 else None)


def _parse_category(item: JsonObject) -> tuple[CocoId, str]:
    if not isinstance(item["name"], str | int) or not (name := str(item["name"]).strip()):
        raise ValueError("has no name")
    return parse_id(item["id"]), name


def _index_by_id(path: Path, key: str, items: Sequence[tuple[Any, ...]]) -> dict[CocoId, int]:
    indices: dict[CocoId, int] = {}
    for index, item in enumerate(items):
        if indices.setdefault(item[0], index) != index:
            raise SkyablateError(f"{path}: two of the {key} have the id {item[0]}.")
    return indices


def _look_up_id(indices: dict[CocoId, int], item: JsonObject, key: str, list_name: str) -> int:
    if (index := indices.get(item[key])) is None and (index := indices.get(parse_id(item[key]))) is None:
        raise ValueError(f"has the {key} {item[key]}, which is not among the {list_name}")
    return index
