"""Parse a YOLO dataset's `data.yaml`, whose paths were often written on another machine."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

from skyablate.data.readers.paths import UNSPLIT, get_basename, infer_split, parse_split_name
from skyablate.data.readers.text import quote_value, read_bytes, read_lines, read_text
from skyablate.errors import SkyablateError

MAX_CLASSES = 10_000
_DEFAULT_FILENAMES = ("data.yaml", "dataset.yaml")
_DATASET_KEY_PATTERN = re.compile(rb"""(^|[{,])\W*(names|train)["']?\s*:""", re.MULTILINE)
_NULL_VALUES = ("", "null", "~", "None")


@dataclass(frozen=True)
class DatasetConfig:
    class_names: list[str] = field(default_factory=list)
    num_classes: int | None = None
    sources: dict[str, list[Path]] = field(default_factory=dict)  # by split: image directories and image lists
    has_keypoints: bool = False
    notes: list[str] = field(default_factory=list)
    class_ids: list[int] = field(default_factory=list)  # of `class_names`, ascending and possibly with gaps


class _BoundedLoader(yaml.BaseLoader):
    """Builds only strings, lists and mappings, so a class called `no` or `010` keeps its name. Stops in a huge file."""

    node_count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.node_count += 1
        if self.node_count > 2 * MAX_CLASSES + 1000:  # a key and a name for each class, and the other settings
            raise OverflowError
        return super().compose_node(parent, index)


class _SplitSource(NamedTuple):
    key: str
    split: str
    declared_path: str
    path: Path | None  # None if `declared_path` was not found


def find_dataset_configs(root: Path, files: Sequence[str]) -> list[Path]:
    """Return the YAML files that define a dataset, from `root` or else from its direct subdirectories."""
    for depth in (0, 1):
        yaml_files = [file for file in files if file.endswith((".yaml", ".yml")) and file.count("/") == depth]
        matches = [file for file in yaml_files if get_basename(file) in _DEFAULT_FILENAMES]
        if matches := matches or [file for file in yaml_files if _DATASET_KEY_PATTERN.search(read_bytes(root / file))]:
            return [root / file for file in matches]
    return []


def read_config(path: Path) -> DatasetConfig:
    try:
        values = yaml.load(read_text(path), _BoundedLoader)
    except OverflowError:
        raise SkyablateError(f"{path} has too many entries. The limit is {MAX_CLASSES:,} classes.") from None
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        location, problem = f", line {mark.line + 1}" if mark else "", getattr(error, "problem", None) or error
        raise SkyablateError(f"{path}{location}: this is not valid YAML ({problem}).") from None
    if not isinstance(values, dict) or not values.keys() & {"names", "nc", "train", "val"}:
        raise SkyablateError(f"{path} must contain a mapping with the keys train, val and names.")
    names, num_classes = _parse_names(path, values.get("names", "")), _parse_num_classes(path, values.get("nc", ""))
    # Names with gaps may be a selection from `nc` classes.
    is_selection = bool(names) and len(names) <= max(names) < (num_classes or 0)
    if names and num_classes not in (None, len(names)) and not is_selection:
        raise SkyablateError(f"{path}: nc is {num_classes}, but there are {len(names)} names.")
    sources, notes = _resolve_sources(path, values)
    return DatasetConfig(list(names.values()), num_classes, sources, "kpt_shape" in values, notes, list(names))


def locate_path(declared_path: str, bases: Sequence[Path]) -> Path | None:
    """Return `declared_path`, or else its longest trailing subpath, that exists in one of the directories `bases`."""
    declared_path = declared_path.replace("\\", "/")
    # Roboflow writes ../ for ./
    if declared_path.startswith("../") and (path := locate_path(declared_path[3:], bases[:1])):
        return path
    parts = declared_path.split("/")
    # A subpath must keep the split name, or `valid/images` would resolve to `images`.
    split = infer_split("/".join(parts[-3:-1] if "." in parts[-1] else parts[-2:]))
    for start in range(len(parts)):
        subpath = "/".join(parts[start:])
        if start and split != UNSPLIT and split not in map(infer_split, parts[start:]):
            break
        for base in bases if subpath else ():
            if os.path.exists(candidate := os.path.join(base, subpath)):  # noqa: PTH110, PTH118 (runs once per image)
                return Path(os.path.normpath(candidate))
    return None


def check_class_count(source: object, class_count: int) -> None:
    if class_count > MAX_CLASSES:
        raise SkyablateError(f"{source} has {class_count:,} classes; the limit is {MAX_CLASSES:,}.")


def _parse_names(path: Path, names: Any) -> dict[int, str]:
    """Return the class names by ascending id."""
    if isinstance(names, str) and names in _NULL_VALUES:
        return {}
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(isinstance(name, str) and name.strip() for name in names.values()):
        raise SkyablateError(f"{path}: names must be a list, such as [car, bus], or a mapping from index to name.")
    check_class_count(path, len(names))
    names_by_id: dict[int, str] = {}
    for key, name in names.items():
        if not re.fullmatch(r"\d{1,9}(\.0*)?", key) or (class_id := int(float(key))) >= MAX_CLASSES:
            raise SkyablateError(
                f"{path}: names has the key {quote_value(key)}, but must have integers from 0 to {MAX_CLASSES - 1:,}."
            )
        if class_id in names_by_id:
            raise SkyablateError(f"{path}: names has the key {class_id} twice.")
        names_by_id[class_id] = name.strip()
    return dict(sorted(names_by_id.items()))


def _parse_num_classes(path: Path, value: Any) -> int | None:
    if value in _NULL_VALUES:
        return None
    if not (isinstance(value, str) and re.fullmatch(r"\d{1,5}(\.0*)?", value) and 0 < float(value) <= MAX_CLASSES):
        raise SkyablateError(f"{path}: nc must be an integer from 1 to {MAX_CLASSES:,}.")
    return int(float(value))


def _resolve_sources(path: Path, values: dict[str, Any]) -> tuple[dict[str, list[Path]], list[str]]:
    """Return the existing paths of each split, and notes on the missing paths that are not errors."""
    bases = _list_base_directories(path, values.get("path"))
    sources = []
    for key, value in values.items():
        split = parse_split_name(key)
        for declared_path in (value if isinstance(value, list) else [value]) if split else ():
            if not isinstance(declared_path, str):
                raise SkyablateError(f"{path}: {key} must be a path, or a list of paths.")
            if declared_path not in _NULL_VALUES:
                sources.append(_SplitSource(key, str(split), declared_path, locate_path(declared_path, bases)))
    paths_by_split: dict[str, list[Path]] = {}
    notes = []
    for source in sources:
        nested_source = _find_nested_source(source, sources, bases)
        if source.path and not nested_source:
            paths_by_split.setdefault(source.split, []).append(source.path)
            continue
        message = f"{path}: {source.key} is {quote_value(source.declared_path)}, which is not in {path.parent}."
        for base in set(bases) - {path.parent}:
            problem = "does not contain it either" if base.is_dir() else "is not a directory"
            message += f" The key path resolves to {base}, which {problem}."
        if nested_source:
            message += f" It cannot refer to {source.path}, which contains the images of {nested_source.key}."
        if "roboflow" in values:  # Roboflow lists all three splits, whichever it exported
            notes += [message] if source.split != "test" else []
        elif source.split == "test":  # training does not need it
            notes.append(f"{message} It is skipped.")
        else:
            raise SkyablateError(f"{message} Correct or remove the key.")
    return paths_by_split, notes


def _list_base_directories(path: Path, declared_root: Any) -> list[Path]:
    """Return the directories that split paths may be relative to, most likely first. `declared_root` is `path:`."""
    if not isinstance(declared_root, str) or declared_root in _NULL_VALUES:
        return [path.parent]
    root = _join_paths(path.parent, declared_root)
    # YOLOv5 keeps these files in data/, next to its sample images/, and resolves `path:` from the parent directory.
    if not root.is_dir() and (yolov5_root := _join_paths(path.parent / "..", declared_root)).is_dir():
        if path.parent.name == "data" and not (path.parent / "labels").is_dir():
            return [yolov5_root, path.parent]
        root = yolov5_root
    # A copy of a dataset still declares the original's directory, so that has lower priority.
    return [root, path.parent] if path.parent in root.parents and root.is_dir() else [path.parent, root]


def _join_paths(base: Path, declared_path: str) -> Path:
    return Path(os.path.normpath(base / declared_path.replace("\\", "/")))


def _is_exact_match(source: _SplitSource, bases: Sequence[Path]) -> bool:
    return any(_join_paths(base, source.declared_path) == source.path for base in bases)


def _find_nested_source(
    source: _SplitSource, sources: Sequence[_SplitSource], bases: Sequence[Path]
) -> _SplitSource | None:
    """Return another split's source that `source` contains only because it was matched by a trailing subpath."""
    if source.path is None or _is_exact_match(source, bases):
        return None
    for other in sources:
        inner, outer = (PurePosixPath(path.replace("\\", "/")) for path in (other.declared_path, source.declared_path))
        if other.split == source.split or other.path is None or inner.is_relative_to(outer):
            continue
        if other.split == "test" and other.path == source.path and not _is_exact_match(other, bases):
            continue  # the missing test split is skipped instead
        image_location: Path | None = other.path
        if other.path.is_file() and source.path.is_dir():
            first_line = next(iter(read_lines(other.path).values()), "")
            image_location = locate_path(first_line, [other.path.parent, *bases])
        if image_location and image_location.is_relative_to(source.path):
            return other
    return None
