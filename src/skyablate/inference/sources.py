"""The input files of `skyablate predict`, and output paths that overwrite no file of the user's."""

import json
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from skyablate.data.images import IMAGE_SUFFIXES
from skyablate.data.readers.paths import (
    PREDICTIONS_MANIFEST,
    filter_by_suffix,
    get_dirname,
    list_files_recursively,
    read_predictions_manifest,
)
from skyablate.errors import SkyablateError
from skyablate.utils.files import write_text

VIDEO_SUFFIXES = (
    *(".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov"),
    *(".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"),
)
_SUPPORTED_SUFFIXES = IMAGE_SUFFIXES + VIDEO_SUFFIXES
_UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".dng", ".iiq", ".nef", ".orf", ".pef", ".raf", ".raw", ".rw2"),
    *(".avif", ".exr", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jxl", ".mpo", ".pgm", ".ppm", ".tga"),
)
DETECTIONS_FILE = "detections.json"


@dataclass(frozen=True)
class Source:
    path: Path
    name: str  # the unique value of `image` in `detections.json`
    output_path: Path | None  # of the annotated copy; None with --no-draw

    @property
    def is_video(self) -> bool:
        return is_video_path(self.path)


def plan_sources(
    paths: Sequence[Path], output_directory: Path, draw: bool, warn: Callable[[str], None] = lambda _: None
) -> list[Source]:
    """List the sources in `paths`, and raise if an output would overwrite a user's file. `warn` gets skipped files."""
    if output_directory.exists() and not output_directory.is_dir():
        raise SkyablateError(f"--out {output_directory} is a file, not a directory.")
    output_directory = _to_absolute(output_directory)
    names = _assign_source_names(paths, warn)
    output_names = _assign_output_names(names) if draw else {}
    sources = [Source(path, names[path], output_directory / output_names[path] if draw else None) for path in names]

    input_paths, previous_outputs = {path.resolve() for path in names}, read_predictions_manifest(output_directory)
    for path in _list_outputs(sources, output_directory):
        if path.resolve() in input_paths:
            raise SkyablateError(f"The output would overwrite the source {path}. Choose another --out.")
        if path.exists() and path not in previous_outputs:
            raise SkyablateError(f"{path} exists and is not an output of `predict`. Move it, or choose another --out.")
    return sources


def register_outputs(sources: Sequence[Source], output_directory: Path, other_names: Sequence[str] = ()) -> None:
    """Add the outputs of `sources` to the list of files that a later `predict` may overwrite."""
    directory = _to_absolute(output_directory)
    paths = {*read_predictions_manifest(directory), *_list_outputs(sources, directory)}
    paths |= {directory / name for name in other_names}
    write_text(
        directory / PREDICTIONS_MANIFEST, json.dumps(sorted(path.relative_to(directory).as_posix() for path in paths))
    )


def choose_partial_directory(output_directory: Path) -> Path:
    """Return an unused path in `output_directory` for the finished outputs of an interrupted command."""
    paths = (output_directory / f"interrupted-{number}" for number in count(1))
    return next(path for path in paths if not os.path.lexists(path))


def _list_outputs(sources: Sequence[Source], output_directory: Path) -> list[Path]:
    return [*(source.output_path for source in sources if source.output_path), output_directory / DETECTIONS_FILE]


def _assign_source_names(paths: Sequence[Path], warn: Callable[[str], None]) -> dict[Path, str]:
    """Name each file relative to the argument in `paths`, or relative to their common parent if two names collide."""
    names: dict[Path, str] = {}
    for argument in paths:
        path = _to_absolute(argument.expanduser())
        if path.is_dir():
            names |= {path / file: file for file in list_media_files(path, argument, warn)}
        elif not path.is_file():
            raise SkyablateError(f"There is no file or directory {argument}.")
        elif path.suffix.lower() in _SUPPORTED_SUFFIXES:
            names.setdefault(path, path.name)
        else:
            raise SkyablateError(f"{argument} has none of the supported suffixes: {' '.join(_SUPPORTED_SUFFIXES)}")
    if len(set(names.values())) == len(names):
        return names
    root = os.path.commonpath(list(names))
    return {path: path.relative_to(root).as_posix() for path in names}


def list_media_files(directory: Path, argument: Path, warn: Callable[[str], None]) -> list[str]:
    """List the images and videos under `directory`, with the files of a directory before its subdirectories."""
    all_files = list_files_recursively(directory, include_predictions=True)
    if skipped := filter_by_suffix(_UNSUPPORTED_IMAGE_SUFFIXES, all_files):
        suffixes = ", ".join(sorted({Path(file).suffix.lower() for file in skipped}))
        warn(
            f"Skipped images of an unsupported format in {argument} ({suffixes}): {len(skipped):,}, "
            f"such as {skipped[0]}. Convert them to .jpg, .png or .tif."
        )
    if not (files := filter_by_suffix(_SUPPORTED_SUFFIXES, all_files)):
        raise SkyablateError(f"{argument} contains no images or videos{' in a supported format' * bool(skipped)}.")
    return sorted(files, key=lambda file: get_dirname(file).split("/"))


def _assign_output_names(names: dict[Path, str]) -> dict[Path, str]:
    """Keep image names and give videos the suffix .mp4. Number the names that collide on a case-insensitive disk."""
    outputs = {
        path: Path(name).with_suffix(".mp4").as_posix() if is_video_path(path) else name for path, name in names.items()
    }
    used_names, counts = {name.casefold() for name in outputs.values()}, Counter[str]()
    for path, name in outputs.items():
        counts[name.casefold()] += 1
        number = counts[name.casefold()]
        while number > 1 and outputs[path].casefold() in used_names:
            outputs[path] = Path(name).with_stem(f"{Path(name).stem}-{number}").as_posix()
            number += 1
        used_names.add(outputs[path].casefold())
    return outputs


def _to_absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (`resolve` would follow symlinks)


def is_video_path(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES
