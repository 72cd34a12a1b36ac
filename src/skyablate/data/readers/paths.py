"""List a dataset's files, infer their splits from their paths, and match label files to images.

A `file` is a relative POSIX path held as a string, because creating a million `Path` objects takes seconds.
"""

import json
import os
import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, lru_cache
from pathlib import Path
from urllib.parse import unquote

from skyablate.data.images import IMAGE_SUFFIXES
from skyablate.errors import SkyablateError, wrap_os_errors

MAX_FILES = 5_000_000
UNSPLIT = "all"
# Lists the files that `skyablate predict` wrote to a directory. Only those are overwritten, and none is read as data.
PREDICTIONS_MANIFEST = ".skyablate-predictions.json"

_SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
    "trainval": "trainval",
}
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
# Pascal VOC's masks are image files with the same stems as the images.
_MASK_DIRECTORIES = ("SegmentationClass", "SegmentationObject")
_FILE_TYPE_DIRECTORY = re.compile(r"(jpeg)?images?|imgs?|annotations?|anns?|labels?|xmls?", re.IGNORECASE)
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio adds it to a file's name


class SplitNotFoundError(SkyablateError):
    """The dataset is valid, but lacks the requested split."""


def resolve_root(root: str | Path) -> Path:
    """Return `root` as an absolute path. Raise if it does not exist."""
    path = Path(root).expanduser().absolute()
    if not path.exists():
        raise SkyablateError(f"There is no directory or file {path}.")
    return path


def make_wrong_format_hint(root: Path) -> str:
    """Return a sentence, with a leading space, for the error of a reader that finds no labels in its format."""
    return f" If it is in another format, detect that with: skyablate data check {shlex.quote(str(root))}"


def read_predictions_manifest(directory: Path) -> set[Path]:
    """Return the files that `skyablate predict --out directory` wrote."""
    try:
        return {directory / name for name in json.loads((directory / PREDICTIONS_MANIFEST).read_bytes())}
    except (OSError, ValueError, TypeError):
        return set()


def list_files_recursively(directory: Path, include_predictions: bool = False) -> list[str]:
    """Return the sorted files under `directory`, except hidden files, system files and outputs of `predict`.

    With `include_predictions`, outputs are excluded only if their `--out` was a subdirectory of `directory`.
    """
    files: list[str] = []
    output_directories = [] if include_predictions else [directory, *directory.parents]
    stack: list[tuple[str, tuple[Path, ...]]] = [("", ())]
    while stack:
        prefix, ancestors = stack.pop()
        if (resolved := (directory / prefix).resolve()) in ancestors:  # a symlink cycle
            continue
        with wrap_os_errors(f"list the directory {directory / prefix}"), os.scandir(resolved) as entries:
            for entry in entries:
                if prefix and entry.name == PREDICTIONS_MANIFEST:
                    output_directories.append(directory / prefix)
                if entry.name[0] == "." or entry.name in _SYSTEM_DIRECTORIES or entry.name in _MASK_DIRECTORIES:
                    continue
                if entry.is_dir():
                    stack.append((f"{prefix}{entry.name}/", (*ancestors, resolved)))
                else:
                    files.append(prefix + entry.name)
        if len(files) > MAX_FILES:
            raise SkyablateError(f"{directory} contains more than {MAX_FILES:,} files. Pass a subdirectory.")
    outputs = set().union(*map(read_predictions_manifest, output_directories))
    excluded = {path.relative_to(directory).as_posix() for path in outputs if path.is_relative_to(directory)}
    # The label directories of `predict --format` are listed as a whole, and are datasets if they are named directly.
    prefixes = tuple(f"{name}/" for name in excluded if "." not in name.rpartition("/")[2])
    return sorted(file for file in files if file not in excluded and not file.startswith(prefixes))


def filter_by_suffix(suffixes: str | tuple[str, ...], files: Iterable[str]) -> list[str]:
    return [file for file in files if file.lower().endswith(suffixes)]


def get_dirname(file: str) -> str:
    return file.rpartition("/")[0]


def get_basename(file: str) -> str:
    return file.rpartition("/")[2]


def strip_suffix(file: str) -> str:
    return file.rpartition(".")[0]


def get_stem(file: str) -> str:
    return strip_suffix(get_basename(file))


def normalize_name(name: str) -> str:
    """Return the stem of an image's name without percent-encoding, case, or the decomposed accents of macOS."""
    name = get_basename(unicodedata.normalize("NFC", unquote(name)).replace("\\", "/")).casefold()
    return strip_suffix(name) if name.endswith(IMAGE_SUFFIXES) else name


def pair_by_stem(image_stems: Iterable[str], files: Iterable[Path]) -> dict[str, Path]:
    """Return `files` by the stem of their image, or by their own stem if they have no image.

    A file that is not named exactly like an image goes to the image without a file that has the same normalized name.
    """
    paired, stems = {file.stem: file for file in files}, set(image_stems)
    if not (orphans := sorted(paired.keys() - stems)):
        return paired
    unpaired = defaultdict(list)
    for stem in sorted(stems - paired.keys()):
        unpaired[normalize_name(stem)].append(stem)
    for orphan in orphans:
        name = normalize_name(orphan)
        if not (matches := unpaired.get(name) or unpaired.get(_UPLOAD_PREFIX.sub("", name))):
            continue
        if len(matches) > 1:
            raise SkyablateError(f"{paired[orphan]} matches both the images {matches[0]} and {matches[1]}. Rename one.")
        if matches[0] in paired:
            raise SkyablateError(f"{paired[matches[0]]} and {paired[orphan]} both match {matches[0]}. Remove one.")
        paired[matches[0]] = paired.pop(orphan)
    return paired


def parse_split_name(word: str) -> str | None:
    return _SPLIT_ALIASES.get(word.lower())


@lru_cache(maxsize=1024)
def infer_split(path: str) -> str:
    """Return the first split that a word of `path` names, as in `valid/` or `instances_val2017.json`, or `UNSPLIT`."""
    return next(filter(None, map(parse_split_name, re.findall("[A-Za-z]+", path))), UNSPLIT)


class ImageIndex:
    """Looks up the images among `files` by the names that label files use."""

    def __init__(self, root: Path, files: Iterable[str]) -> None:
        self.root = root
        self.images = filter_by_suffix(IMAGE_SUFFIXES, files)
        self._image_set = set(self.images)
        self._by_directory_and_stem: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for image in self.images:
            stem = get_stem(image)
            self._by_directory_and_stem[_normalize_directory(get_dirname(image)), stem].append(image)
            self._by_stem[stem].append(image)

    def __contains__(self, image: str) -> bool:
        return image in self._image_set

    @cached_property
    def _by_normalized_name(self) -> dict[str, list[str]]:
        images = defaultdict(list)
        for image in self.images:
            images[normalize_name(image)].append(image)
        return images

    def find_image(self, directory: str, stem: str, context: str, name: str = "", split: str = UNSPLIT) -> str | None:
        """Return the image with `stem` in `directory` or its parallel image directory, or else in any directory.

        Ties are broken by the trailing path `name` and then by `split`. `context` starts the error if one remains.
        """
        matches = self._by_directory_and_stem.get((_normalize_directory(directory), stem)) or [
            image for image in self._by_stem.get(stem, ()) if _is_split_compatible(directory, get_dirname(image))
        ]
        return self._select_match(matches, context, name, split)

    def find_respelled_image(self, directory: str, name: str, context: str, split: str = UNSPLIT) -> str | None:
        """Return the image that equals `name` after `normalize_name`, for a name that `find_image` does not find."""
        key = normalize_name(name)
        images = self._by_normalized_name.get(key) or self._by_normalized_name.get(_UPLOAD_PREFIX.sub("", key), [])
        matches = [image for image in images if _is_split_compatible(directory, get_dirname(image))]
        return self._select_match(matches, context, unquote(name), split)

    def _select_match(self, matches: list[str], context: str, name: str, split: str) -> str | None:
        if len(matches) > 1:
            matches = [image for image in matches if f"/{image}".endswith(f"/{name}")] or matches
        if len(matches) > 1:
            matches = [image for image in matches if infer_split(get_dirname(image)) == split] or matches
        if len(matches) > 1:
            raise SkyablateError(
                f"{context} matches both {self.root / matches[0]} and {self.root / matches[1]}. Rename or remove one."
            )
        return matches[0] if matches else None


def _is_split_compatible(directory: str, other_directory: str) -> bool:
    return len({infer_split(directory), infer_split(other_directory)} - {UNSPLIT, "trainval"}) < 2


@lru_cache(maxsize=1024)
def _normalize_directory(directory: str) -> str:
    """Drop the components that name a file type, so that `Annotations/day` and `JPEGImages/day` both give `day`."""
    return "/".join(part for part in directory.split("/") if part and not _FILE_TYPE_DIRECTORY.fullmatch(part))
