"""Resolve the images that a user names for a report, with `report --image` or with a study's `images`."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from skyablate.config.schema import Settings
from skyablate.data.images import describe_images
from skyablate.errors import SkyablateError, format_error, format_suggestion, format_truncated_list
from skyablate.records import Split
from skyablate.runs.run_directory import RunDirectory
from skyablate.studies.splits import SplitReader
from skyablate.studies.study import MAX_IMAGE_COUNT, Study

if TYPE_CHECKING:  # the manifest imports the planner, which imports this module
    from skyablate.studies.manifest import Manifest


def find_image_index(split: Split, name: str) -> int:
    """Return the index in `split` of the image `name`: a file name, its stem, the end of its path, or a file.

    A path to a file is matched by content, so a copy is found and an image of the same name in another split is not.
    """
    path, parts = Path(name), PurePosixPath(name.replace("\\", "/")).parts
    is_file, indices = False, []
    with suppress(OSError, RuntimeError):  # a name that is too long for a file, or that starts with an unknown ~user
        is_file = (path := path.expanduser()).is_file()
    if not is_file or len(parts) == 1:
        indices = [index for index, record in enumerate(split.records) if record.name == name] or [
            index
            for index, record in enumerate(split.records)
            if name == record.image.path.stem or record.image.path.parts[-len(parts) :] == parts
        ]
    if is_file and not indices:
        digest = describe_images([path.absolute()])[0].digest
        copies = [index for index, record in enumerate(split.records) if record.image.digest == digest]
        indices = sorted(copies, key=lambda index: split.records[index].image.path.name != path.name)[:1]
    if not indices:
        suggestion = "" if is_file else format_suggestion(path.stem, (record.name for record in split.records))
        hint = suggestion or f" Its first image is '{split.records[0].name}'."
        raise SkyablateError(f"'{name}' is not an image of the scored split, {split.name}.{hint}")
    if len(indices) > 1:
        paths = format_truncated_list([str(split.records[index].image.path) for index in indices], 3)
        raise SkyablateError(f"'{name}' names {len(indices):,} images of {split.name}. Give one of the paths {paths}.")
    return indices[0]


def check_study_images(study: Study, settings: Settings, reader: SplitReader) -> None:
    """Raise if one of `study.images` is in neither `settings.split` nor test, on which the runs can be scored later."""
    for name in study.images:
        errors = []
        for split_name in dict.fromkeys([settings.split, "val", "test"]):
            try:
                find_image_index(reader.read_split(settings, split_name), name)
                break
            except SkyablateError as error:
                errors.append(error)
        else:
            raise SkyablateError(f"images: {errors[0]}")


def resolve_named_images(store: Path, manifests: Sequence["Manifest"], names: Sequence[str]) -> list[list[str]]:
    """Return, for each of `manifests`, the record names of those of `names` that are in its scored split.

    Raises if a name is in the scored split of no manifest.
    """
    if len(names) > MAX_IMAGE_COUNT:
        raise SkyablateError(f"--image is given {len(names):,} times; the limit is {MAX_IMAGE_COUNT}.")
    reader = SplitReader()
    names_by_key: dict[str, list[str]] = {manifest.key: [] for manifest in manifests}
    for name in names:
        errors = []
        for manifest in manifests:
            try:
                split = _read_scored_split(store, manifest, reader)
                names_by_key[manifest.key].append(split.records[find_image_index(split, name)].name)
            except (SkyablateError, OSError) as error:
                errors.append(format_error(error))
        if len(errors) == len(manifests):
            raise SkyablateError(f"--image: {' '.join(dict.fromkeys(errors))}")
    return [names_by_key[manifest.key] for manifest in manifests]


def _read_scored_split(store: Path, manifest: "Manifest", reader: SplitReader) -> Split:
    """Return the scored split of the first finished run of `manifest`, starting with the baseline's."""
    run_ids = [*manifest.rows[manifest.study.baseline_name].runs.values(), *manifest.run_ids]
    for run in (RunDirectory(store / run_id) for run_id in run_ids):
        if run.is_finished:
            settings = run.read_settings()
            if manifest.split:
                return reader.read_scored_split(settings, manifest.split).split
            return reader.read_split(settings, settings.split)
    raise SkyablateError(f"no run of {manifest.study.name} has finished.")
