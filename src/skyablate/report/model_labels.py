"""Short labels that tell several trained models apart, for the columns of a figure."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from skyablate.config.groups import read_preset_choices
from skyablate.config.schema import Settings
from skyablate.errors import SkyablateError
from skyablate.inference.loading import ModelSource
from skyablate.runs.run_directory import RunDirectory
from skyablate.studies.manifest import MANIFEST_DIRECTORY, list_records, manifests_in

MAX_LABEL_KEYS = 3
_IGNORED_KEYS = {"options", "store", "device", "workers", "logger", "wandb"}
# The manifest of a `train` command. Its row names are relative to that command, and omit the shared overrides.
_SWEEP_NAME = re.compile(r"(run|sweep-.*)-[0-9a-f]{6}")


def label_models(sources: Sequence[ModelSource]) -> list[str]:
    """Return a label for each of `sources`: its study row, the options in which it differs, or a file's name.

    Equal labels are extended by the settings that differ, such as the seed, and at last by the path.
    """
    paths = [source.path for source in sources]
    settings = {source.path: RunDirectory(source.path).read_settings() for source in sources if source.format == "run"}
    row_names = _find_row_names(list(settings))
    labels = {path: path.name for path in paths}
    labels |= {path: row_names.get(path) or _format_options(settings[path], settings) for path in settings}
    for group in _list_collisions(labels):
        values = {path: dict(_flatten_settings(settings[path].model_dump())) for path in group if path in settings}
        for path, run_values in values.items():
            keys = [key for key in run_values if any(other.get(key) != run_values[key] for other in values.values())]
            labels[path] = " ".join([labels[path], *(f"{key}={run_values[key]}" for key in keys[:MAX_LABEL_KEYS])])
    for group in _list_collisions(labels):
        # Ultralytics and YOLOv5 name every checkpoint NAME/weights/best.pt.
        shared_parts = set.intersection(*(set(path.parts) for path in group))
        for path in group:
            labels[path] += f" ({'/'.join(part for part in path.parts if part not in shared_parts)})"
    return [labels[path] for path in paths]


def _find_row_names(run_paths: Sequence[Path]) -> dict[Path, str]:
    """Return the row of each run in the study that has most of `run_paths`, or the latest such study."""
    candidates: list[dict[Path, str]] = [{}]
    for store in dict.fromkeys(path.parent for path in run_paths):
        for file in list_records(store / MANIFEST_DIRECTORY):
            if _SWEEP_NAME.fullmatch(file.stem.rsplit("-", 2)[0]):
                continue
            with suppress(SkyablateError):  # a damaged manifest costs only its names
                rows = manifests_in(store, [file.stem])[0].rows
                names = {store / run_id: name for name in reversed(rows) for run_id in rows[name].runs.values()}
                candidates.append({path: names[path] for path in run_paths if path in names})
    return max(reversed(candidates), key=len)


def _format_options(settings: Settings, all_settings: Mapping[Path, Settings]) -> str:
    """Return the preset, and its changed options that not all of `all_settings` share."""
    preset = read_preset_choices(settings.options["model"])
    overrides = [
        f"{group}={option}"
        for group, option in settings.options.items()
        if group not in ("model", "logger")
        and option != preset.get(group)
        and any(other.options.get(group) != option for other in all_settings.values())
    ]
    if any(other.resolution != settings.resolution for other in all_settings.values()):
        overrides.append(f"resolution={settings.resolution}")
    return " ".join([settings.options["model"], *overrides])


def _flatten_settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if f"{prefix}{key}" in _IGNORED_KEYS or key.startswith("_"):
            continue
        if isinstance(value, Mapping):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        else:
            # A figure is published, and a path would show the account's name.
            yield f"{prefix}{key}", Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def _list_collisions(labels: Mapping[Path, str]) -> list[list[Path]]:
    groups = ([path for path in labels if labels[path] == label] for label in dict.fromkeys(labels.values()))
    return [group for group in groups if len(group) > 1]
