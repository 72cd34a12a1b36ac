"""Cache values parsed from files, keyed by file stamp (size, modification time and change time)."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

from skyablate.errors import wrap_os_errors
from skyablate.utils.files import get_cache_directory, get_file_stamp, write_text

T = TypeVar("T")


def cache_by_file_stamp(parse: Callable[[Path], T]) -> Callable[[Path], T]:
    """Memoize `parse` until the file changes. Reading one split parses the others too, for their classes."""
    entries: dict[str, list[Any]] = {}

    @wraps(parse)
    def parse_cached(path: Path) -> T:
        _update_entries(entries, {str(path): path}, lambda path: [parse(path)])
        return entries[str(path)][1]

    return parse_cached


def parse_with_disk_cache(
    cache_name: str,
    directory: Path,
    paths: Mapping[str, Path],
    parse: Callable[[Path], Sequence[Any]],
    version: Sequence[int] = (),
    map_function: Callable[..., Iterable[Sequence[Any]]] = map,
) -> dict[str, list[Any]]:
    """Return the JSON-serializable fields `parse(path)` by key of `paths`, parsing only new and changed files.

    There is one cache file per `cache_name` and `directory`. A different `version` invalidates its entries.
    """
    digest = hashlib.sha256(os.fsencode(directory.resolve())).hexdigest()[:32]
    cache_path = get_cache_directory() / cache_name / f"{digest}.json"
    try:
        entries = {key: [stamp, *fields] for key, (stamp, *fields) in json.loads(cache_path.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        entries = {}
    if _update_entries(entries, paths, parse, version, map_function):
        with suppress(OSError):  # a full or read-only cache only costs time
            write_text(cache_path, json.dumps(entries))
    return {key: entries[key][1:] for key in paths}


def _update_entries(
    entries: dict[str, list[Any]],
    paths: Mapping[str, Path],
    parse: Callable[[Path], Sequence[Any]],
    version: Sequence[int] = (),
    map_function: Callable[..., Iterable[Sequence[Any]]] = map,
) -> bool:
    """Set `entries[key]` to `[stamp, *parse(path)]` where it is missing or stale. Return whether any was."""
    stale_stamps = {}
    for key, path in paths.items():
        with wrap_os_errors(f"read {path}"):
            stamp = [*get_file_stamp(path), *version]  # before parsing, so that a concurrent edit is detected next time
        if key not in entries or entries[key][0] != stamp:
            stale_stamps[key] = stamp
    for key, fields in zip(stale_stamps, map_function(parse, [paths[key] for key in stale_stamps]), strict=True):
        entries[key] = [stale_stamps[key], *fields]
    return bool(stale_stamps)
