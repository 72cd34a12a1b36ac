"""The workflow of `skyablate data check`: read a dataset as training would, and report on it."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from skyablate.config.composer import Composer
from skyablate.config.instantiate import instantiate_partial
from skyablate.config.overrides import get_override_key, normalize_override
from skyablate.config.schema import Settings
from skyablate.data.check import compute_dataset_statistics, verify_images
from skyablate.data.crowd_masking import mask_crowds
from skyablate.data.labels import merge_classes
from skyablate.data.overlap import Overlap, separate_splits
from skyablate.data.readers import visdrone
from skyablate.data.readers.formats import detect_formats
from skyablate.data.readers.paths import SplitNotFoundError, resolve_root
from skyablate.errors import SkyablateError
from skyablate.records import Split
from skyablate.utils.files import get_cache_directory
from skyablate.utils.processes import call_isolated, freeze_gc_after_imports
from skyablate.utils.progress import Reporter

RESOLUTIONS = (640, 1024, 1504)
SHEET_FILENAME = "data-check.jpg"
SHEET_IMAGE_COUNT = 24  # a subset, so that a large dataset need not be cached for the sample sheet


def check_data(
    path: Path, overrides: Sequence[str], sheet_path: Path | None, reporter: Reporter
) -> tuple[dict[str, Any], Split]:
    """Return the JSON-serializable report on the dataset at `path` and its first split. Draw samples to `sheet_path`.

    `overrides` may select the format, and the model, resolution and augmentation of the samples.
    """
    root = resolve_root(path)
    requested_formats = [override.partition("=")[2] for override in overrides if get_override_key(override) == "data"]
    data_format, *other_formats = requested_formats[-1:] or detect_formats(root)
    other_overrides = [override for override in overrides if get_override_key(override) != "data"]
    train_overrides = [f"data={data_format}", f"data.root={root}", *other_overrides]
    settings = Composer().compose_settings([normalize_override(override) for override in train_overrides])

    is_single_split = data_format == "visdrone" and visdrone.is_split_directory(root)
    splits = {root.name: visdrone.read_split_directory(root, root.name)} if is_single_split else _read_splits(settings)
    if settings.classes.merge:
        splits = {name: merge_classes(split, settings.classes.merge) for name, split in splits.items()}
    verify_images(splits, settings.raster, reporter)
    resolutions = {*RESOLUTIONS, settings.input_size} if isinstance(settings.input_size, int) else RESOLUTIONS
    statistics = compute_dataset_statistics(splits, sorted(resolutions), _compute_min_match_size(settings))

    statistics["notes"] += [f"There are also {name} labels; add data={name} to check those." for name in other_formats]
    statistics["notes"] += _describe_missing_boxes(statistics["splits"])
    overlaps, overlap_notes, overlap_error = _check_overlap(splits)
    statistics["notes"] += overlap_notes + ([f"Training is refused: {overlap_error}"] if overlap_error else [])
    can_train = not overlap_error and all(name in splits and splits[name].has_boxes for name in ("train", "val"))
    first_split = next(iter(splits.values()))
    if sheet_path and first_split.has_boxes:
        reporter.report_progress("Drawing samples", 0, 1)
        sheet_split = mask_crowds(_select_sheet_images(first_split), settings.raster)
        call_isolated(_draw_sample_sheet, settings, sheet_split, sheet_path, reporter=reporter)
    return {
        "format": data_format,
        "root": str(root),
        **statistics,
        "shared_with_train": {name: asdict(overlap) for name, overlap in overlaps.items()},
        "overrides": train_overrides if can_train else None,
        "command": shlex.join(["skyablate", "train", *train_overrides]) if can_train else None,
        "sheet": str(sheet_path) if sheet_path and first_split.has_boxes else None,
        "error": _describe_empty_split(splits, root),
    }, first_split


def resolve_sheet_path(dataset_path: Path, requested_path: Path | None) -> Path:
    """Return the output path of the sample sheet, which is never inside the dataset."""
    directory = (dataset_path.parent if dataset_path.is_file() else dataset_path).expanduser().resolve()
    path = (requested_path or Path(SHEET_FILENAME)).expanduser().absolute()
    if path.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        raise SkyablateError(f"--sheet: {path} must end in .jpg or .png.")
    if not path.resolve().is_relative_to(directory):
        return path
    if requested_path:
        raise SkyablateError(f"--sheet: {path} is inside the dataset, which is never modified.")
    return get_cache_directory() / SHEET_FILENAME


def _read_splits(settings: Settings) -> dict[str, Split]:
    read_split, splits, errors = instantiate_partial("data", settings.data_reader), {}, []
    for name in ("train", "val", "test"):
        try:
            splits[name] = read_split(name)
        except SplitNotFoundError as error:
            errors.append(error)
    if not splits:
        raise errors[0]
    return splits


def _check_overlap(splits: dict[str, Split]) -> tuple[dict[str, Overlap], list[str], str | None]:
    """Return what val and test share with train, notes on that, and the error for which `train` would refuse val."""
    overlaps: dict[str, Overlap] = {}
    notes, val_error = [], None
    for name in (name for name in ("val", "test") if name in splits and "train" in splits):
        try:
            overlap = overlaps[name] = separate_splits(splits["train"], splits[name])[1]
        except SkyablateError as error:
            if name == "val":
                val_error = str(error)
            else:
                notes.append(f"split={name} is refused: {error}")
            continue
        if overlap.images:
            effect = "training leaves them out" if name == "val" else f"identical {name} images are not scored"
            notes.append(f"{overlap.images:,} train images are also in {name}, so {effect}.")
        if overlap.sequences:
            notes.append(
                f"{overlap.sequence_images:,} of the {len(splits[name].records):,} {name} images are from videos or "
                f"flights that also have frames in train (sequences: {overlap.sequences:,}), which inflates scores."
            )
    return overlaps, notes, val_error


def _compute_min_match_size(settings: Settings) -> tuple[float, float]:
    """Return the width and height up to which a box is too small for every anchor, before anchor fitting."""
    with suppress(KeyError):
        anchors = np.concatenate([settings.assigner["anchors"][level] for level in settings.levels.heads])
        width, height = anchors.min(axis=0) / settings.assigner["max_ratio"]
        return width, height
    return 0, 0


def _describe_empty_split(splits: dict[str, Split], root: Path) -> str | None:
    """Return an error for a split without boxes. An absent split is allowed: a VisDrone split can be checked alone."""
    for split in [splits[name] for name in ("train", "val") if name in splits] or splits.values():
        if not split.has_boxes:
            cause = "\n".join(split.notes) or "Its labels are empty, or classes.merge drops all their classes."
            return f"The {split.name} split of {root} has no boxes, so the dataset cannot be trained on.\n{cause}"
    return None


def _describe_missing_boxes(summaries: dict[str, Any]) -> list[str]:
    """Return notes on the splits, or else the classes, that have no boxes for training or validation."""
    if missing := [name for name in ("train", "val") if not summaries.get(name, {}).get("boxes")]:
        present = " and ".join(summaries)
        return [f"Training needs train and val splits with boxes. This has {present}, and no {missing[0]} boxes."]
    notes = []
    for split_name, effect in (("train", "learned"), ("val", "scored")):
        if class_names := [name for name, count in summaries[split_name]["boxes_per_class"].items() if not count]:
            notes.append(f"No {split_name} boxes, so not {effect}: {', '.join(class_names)}.")
    return notes


def _select_sheet_images(split: Split) -> Split:
    labeled = [record for record in split.records if len(record.boxes)]
    indices = np.random.default_rng(0).permutation(len(labeled))[:SHEET_IMAGE_COUNT]
    return replace(split, records=tuple(labeled[index] for index in indices))


def _draw_sample_sheet(settings: Settings, split: Split, path: Path, reporter: Reporter) -> None:
    """Draw the sheet in the child process, so that only the child imports torch."""
    with freeze_gc_after_imports():
        from skyablate.training.sample_sheet import draw_sheet

    draw_sheet(settings, split, path, reporter)
