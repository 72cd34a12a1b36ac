"""Read detections from COCO results or the JSON of `skyablate predict`, and match them to a split."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skyablate.data.readers.coco import JsonObject, load_json, parse_box, parse_id, parse_items
from skyablate.data.readers.listing import is_dont_care
from skyablate.data.readers.paths import get_basename, get_stem, normalize_name
from skyablate.data.readers.text import quote_value
from skyablate.errors import SkyablateError, format_truncated_list
from skyablate.records import CocoId, Detections, Split

UNSCORED_LABEL = -1


def read_json_detections(
    path: Path, split: Split, first_class: int | None = None, detector_classes: Mapping[int, str] | None = None
) -> list[Detections]:
    """Read one `Detections` per record, in file order.

    Ids refer to the file's own `images` and `categories`, or else to the dataset's COCO file. For other formats,
    images are matched by name, and category ids start at `first_class`, which is inferred if it is unambiguous.
    `detector_classes` has the class names by the detector's 0-based index, including don't-care classes, and
    overrides the categories of a COCO dataset too.
    """
    items = _load_items(path)
    images = _ImageLookup(split, items)
    categories = _select_categories(path, split, items, first_class, detector_classes, images.has_stem_ids)
    find_label = build_label_lookup(split, categories)

    def parse_detection(item: JsonObject) -> tuple[float, ...]:
        if isinstance(score := item["score"], str):
            with suppress(ValueError):
                score = float(score)
        if isinstance(score, bool) or not isinstance(score, int | float) or not math.isfinite(score):
            raise ValueError(f"has {quote_value(score)} for a score, which must be a number")
        if "box" in item and "bbox" not in item:
            xyxy = parse_box(item, "box")
            return images.find_image(None, item["image"]), find_label(item["class"]), score, *xyxy
        x, y, width, height = parse_box(item)
        name = item.get("file_name")
        index = images.find_image(item.get("image_id") if name else item["image_id"], name)
        return index, find_label(item.get("category_name") or item["category_id"]), score, x, y, x + width, y + height

    table = np.array(parse_items(path, "detections", items, parse_detection), float).reshape(-1, 7)
    if split.coco_categories is not None and not any("file_name" in item or "image" in item for item in items):
        _check_ids_are_not_stems(path, split, table, images.index_by_number)
    table = table[table[:, 1] != UNSCORED_LABEL]
    table = table[np.argsort(table[:, 0], kind="stable")]
    by_image = np.split(table, np.searchsorted(table[:, 0], np.arange(1, len(split.records))))
    return [Detections(rows[:, 3:], rows[:, 2], rows[:, 1].astype(np.int64)) for rows in by_image]


def build_label_lookup(split: Split, categories: Mapping[Any, str]) -> Callable[[Any], int]:
    """Return a function from a category id or class name to its index in `split.classes`, or `UNSCORED_LABEL`."""

    @cache
    def find_label(key: Any) -> int:
        name = key if key in split.classes else categories.get(parse_id(key), key)
        if name in split.classes:
            return split.classes.index(name)
        if is_dont_care(str(name)):
            return UNSCORED_LABEL
        choices = format_truncated_list([f"{category_id} {name}" for category_id, name in categories.items()], 100)
        raise ValueError(f"has the class {quote_value(key)}, which is not among the dataset's: {choices}")

    return find_label


def _load_items(path: Path) -> list[Any]:
    """Return the list of detections. Names replace the ids that the file itself defines, as a COCO file does."""
    content = load_json(path)
    items = content.get("annotations") if isinstance(content, dict) else content
    if not isinstance(items, list):
        raise SkyablateError(f"{path} must contain a list of detections with image_id, category_id, bbox and score.")
    for list_key, source_key, id_key, name_key in (
        ("images", "file_name", "image_id", "file_name"),
        ("categories", "name", "category_id", "category_name"),
    ):
        with suppress(TypeError, KeyError, ValueError):  # there is no such list, or the parser reports the detection
            names = {parse_id(entry["id"]): str(entry[source_key]) for entry in content[list_key]}
            for item in items:
                item.setdefault(name_key, names[parse_id(item[id_key])])
                del item[id_key]
    return items


def _collect_values(items: Sequence[Any], first_key: str, second_key: str) -> list[tuple[Any, Any]]:
    """Return the distinct pairs of values of the items that have `first_key`. A missing second value is None."""
    pairs = ((item.get(first_key), item.get(second_key)) for item in items if isinstance(item, dict))
    scalar_pairs = (pair for pair in pairs if isinstance(pair[1], str | None))
    return list(dict.fromkeys(pair for pair in scalar_pairs if type(pair[0]) in (int, str) or _is_integral(pair[0])))


def _is_integral(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer()


def _is_stem(image_id: Any, file_name: str) -> bool:
    """Return whether `image_id` only repeats `file_name`, as YOLOv5 and Ultralytics write 000017.jpg as 17."""
    file_name = file_name.replace("\\", "/")
    return parse_id(image_id) in (parse_id(get_stem(file_name)), get_basename(file_name))


class _ImageLookup:
    """Finds the record that a detection's `image_id` and `file_name` refer to."""

    def __init__(self, split: Split, items: Sequence[Any]) -> None:
        self._split, records = split, list(enumerate(split.records))
        self._index_by_name = {normalize_name(record.name): index for index, record in records}
        for index, record in records:
            self._index_by_name[record.name] = self._index_by_name[record.long_name or record.image.path.name] = index
        self.index_by_number = {parse_id(record.name): index for index, record in records}
        if len(self.index_by_number) < len(records):
            self.index_by_number = {}
        self._index_by_id: Mapping[CocoId | None, int] = {record.coco_id: index for index, record in records}
        pairs = _collect_values(items, "image_id", "file_name")
        # Whether the ids are the files' stems, in which case the detector has not seen the dataset's COCO file.
        self.has_stem_ids = split.coco_categories is None or (
            all(_is_stem(key, name) if name else parse_id(key) in self.index_by_number for key, name in pairs)
            and not all(self._is_dataset_id(key, name) for key, name in pairs)
        )
        self.find_image = cache(self._find_image)

    def _is_dataset_id(self, image_id: Any, file_name: str | None) -> bool:
        index = self._index_by_id.get(parse_id(image_id))
        return index is not None and (not file_name or self._is_named(index, file_name))

    def _is_named(self, index: int, file_name: str) -> bool:
        if (named_index := self._find_by_name(file_name)) is not None:
            return named_index == index
        return get_stem(file_name.replace("\\", "/")) == self._split.records[index].image.path.stem

    def _find_by_name(self, name: Any) -> int | None:
        if not isinstance(name, str):
            return None
        parts = name.replace("\\", "/").split("/")
        names = (*("/".join(parts[start:]) for start in range(len(parts))), get_stem(parts[-1]), normalize_name(name))
        return next((self._index_by_name[name] for name in names if name in self._index_by_name), None)

    def _find_image(self, image_id: Any, file_name: str | None) -> int:
        index = None
        if image_id is not None:
            # Without a COCO file, a number next to a file name belongs to a numbering of the detector's own.
            numbers = {} if file_name else self.index_by_number
            index = (numbers if self.has_stem_ids else self._index_by_id).get(parse_id(image_id))
            if index is None and not (file_name and _is_stem(image_id, file_name)):
                index = self._find_by_name(image_id)
        if file_name and index is not None and not self._is_named(index, file_name):
            raise ValueError(
                f"has the image_id {image_id}, which is {self._split.records[index].image.path.name} in the dataset, "
                f"but the file_name {quote_value(file_name)}. Remove the wrong one of the two keys"
            )
        if index is None and (index := self._find_by_name(file_name)) is None:
            has_ids = self._split.coco_categories is not None
            raise ValueError(
                f"is for the image {quote_value(file_name or image_id)}, which is not in the split '{self._split.name}'"
                + ("" if has_ids else ". Set image_id or file_name to each image's name")
            )
        return index


def _check_ids_are_not_stems(
    path: Path, split: Split, table: NDArray[np.float64], index_by_number: Mapping[CocoId, int]
) -> None:
    """Raise if the ids are also the stems of other images, whose objects the detections fit far better."""
    indices, first_rows = np.unique((table := table[np.argsort(-table[:, 2])])[:, 0].astype(int), return_index=True)
    alternatives = [index_by_number.get(split.records[index].coco_id or 0, -1) for index in indices]
    if -1 in alternatives or alternatives == indices.tolist():
        return

    def count_hits(record_indices: Sequence[int]) -> int:
        """Count the images whose best detection has an IoU above 0.5 with an object."""
        hit_count = 0
        for index, box in zip(record_indices, table[first_rows, 3:], strict=True):
            boxes = split.records[index].boxes
            overlaps = (np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])).clip(0).prod(axis=1)
            hit_count += (3 * overlaps > (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) + np.prod(box[2:] - box[:2])).any()
        return hit_count

    if count_hits(alternatives) > max(2 * count_hits(indices.tolist()), len(indices) / 2, 1):
        index, alternative = next(pair for pair in zip(indices, alternatives, strict=True) if pair[0] != pair[1])
        record, other = split.records[index], split.records[alternative]
        raise SkyablateError(
            f"{path}: the image_id {record.coco_id} is {record.image.path.name} in the dataset, but the detections fit "
            f"if it is the name of {other.image.path.name}, as YOLOv5 writes it. Add file_name to each detection, or "
            "use the dataset's ids."
        )


def _select_categories(
    path: Path,
    split: Split,
    items: Sequence[Any],
    first_class: int | None,
    detector_classes: Mapping[int, str] | None,
    has_stem_ids: bool,
) -> Mapping[Any, str]:
    """Return the class names by the file's category ids."""
    pairs = [(parse_id(key), name) for key, name in _collect_values(items, "category_id", "category_name")]
    unnamed_ids = {key for key, name in pairs if not name and isinstance(key, int)}
    classes = detector_classes or dict(enumerate(split.classes))
    if split.coco_categories and not detector_classes and first_class is None:
        one_based = dict(enumerate(split.classes, 1))
        if all(one_based.get(key) == split.coco_categories.get(key) for key in unnamed_ids) or not has_stem_ids:
            _check_category_names(path, [(key, name) for key, name in pairs if name], split)
            return split.coco_categories
        if not unnamed_ids <= one_based.keys():
            return split.coco_categories
        if unnamed_ids <= split.coco_categories.keys():
            key = min(key for key in unnamed_ids if one_based[key] != split.coco_categories[key])
            raise SkyablateError(
                f"{path} does not use the dataset's image ids, so its category_id {key} could be "
                f"{split.coco_categories[key]}, as in the dataset, or {one_based[key]}, as Ultralytics counts. "
                "Add --first-class 0 or --first-class 1."
            )
        first_class = 1
    if first_class is None:
        has_file_names = bool(items) and isinstance(items[0], dict) and "file_name" in items[0]
        # VisDrone's categories are 1-based, as are those of the tools that write `file_name`, including this one.
        first_class = _infer_first_class(path, unnamed_ids, classes, split.is_visdrone or has_file_names)
    return {index + first_class: name for index, name in classes.items()}


def _check_category_names(path: Path, pairs: Sequence[tuple[CocoId, str]], split: Split) -> None:
    """Raise if a category id names another class than its `category_name`, unless the ids count the classes."""
    categories, pairs = split.coco_categories or {}, [pair for pair in pairs if pair[1] in split.classes]
    if any(set(pairs) <= set(enumerate(split.classes, start)) for start in (0, 1)):
        return
    for key, name in pairs:
        if categories.get(key, name) != name:
            raise SkyablateError(
                f"{path} has the category_id {key}, which is {quote_value(categories[key])} in the dataset, with the "
                f"category_name {quote_value(name)}. Remove the wrong one of the two keys, or pass --classes."
            )


def _infer_first_class(path: Path, category_ids: set[int], classes: Mapping[int, str], prefer_one: bool) -> int:
    candidates = [first for first in (0, 1) if all(key - first in classes for key in category_ids)]
    if len(candidates) < 2:
        return candidates[0] if candidates else int(0 not in category_ids)
    if prefer_one or not category_ids:
        return 1
    raise SkyablateError(
        f"{path} has neither category 0 nor {max(classes) + 1}, so its classes could be 0-based or 1-based. "
        "Add --first-class 0 or --first-class 1."
    )
