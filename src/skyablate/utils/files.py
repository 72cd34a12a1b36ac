"""File locations, atomic writes, locks and content hashes."""

import errno
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from skyablate.errors import SkyablateError

PACKAGE_DIRECTORY = Path(__file__).parents[1]
TEMPORARY_PREFIX = ".draft-"
_WORK_DIRECTORY_SUFFIX = "-directory"
PRETRAINED_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")


def get_cache_directory() -> Path:
    """Return the directory for files that can be rebuilt: `SKYABLATE_CACHE`, or the user's cache directory."""
    return Path(os.environ.get("SKYABLATE_CACHE") or platformdirs.user_cache_dir("skyablate")).absolute()


def find_pretrained_file(path: Path) -> Path:
    """Return the weights file for `path`, which is that file or a directory in the Hugging Face Hub's layout."""
    for candidate in (path, *(path / name for name in PRETRAINED_FILE_NAMES)):
        if candidate.is_file():
            return candidate
    file_names = " or ".join(PRETRAINED_FILE_NAMES)
    raise SkyablateError(f"backbone.pretrained: {path} is neither a weights file nor a directory with {file_names}.")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block succeeds. An `OSError` names `path`.

    Both are in the same directory, because a rename is atomic only within one file system.
    """
    # `path.name` is truncated because it may already have the maximum length.
    temporary_path = path.parent / f"{TEMPORARY_PREFIX}{uuid.uuid4().hex[:8]}.{path.name[-50:]}"
    try:
        with attribute_errors_to(path, temporary_path):
            _make_directory(path.parent)
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


@contextmanager
def atomic_directory(path: Path, obsolete_files: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield an empty directory, whose files appear in `path` only if the block succeeds. An `OSError` names `path`.

    They replace the files of the same names, which the caller must have checked to be an earlier output, and
    `obsolete_files`, the other files of that output under `path`, are deleted. All other files in `path` are kept.
    """
    # An existing directory is never renamed: it may be a mount point, a symlink or the working directory.
    parent = path if path.is_dir() else path.parent
    work_directory = parent / f"{TEMPORARY_PREFIX}{uuid.uuid4().hex[:8]}{_WORK_DIRECTORY_SUFFIX}"
    new_directory = work_directory / "new"
    with attribute_errors_to(path, new_directory):
        try:
            _make_directory(work_directory)
            with FileLock(work_directory / "lock"):
                new_directory.mkdir()
                if os.path.lexists(path):
                    _make_directory(path)  # raises for a file, before the block does its work
                yield new_directory
                with _serialize_swaps():
                    if path.is_dir():
                        _swap_files(new_directory, path, work_directory / "old", obsolete_files)
                    else:
                        new_directory.rename(path)
        finally:
            if not (work_directory / "old").exists():  # or else it holds files that could not be restored
                shutil.rmtree(work_directory, ignore_errors=True)
    for directory in path.glob(f"{TEMPORARY_PREFIX}*{_WORK_DIRECTORY_SUFFIX}"):
        # The lock is acquired before `new` is created, so a writer that is starting is not taken for a killed one.
        if (directory / "new").exists() and not is_locked(directory / "lock"):
            shutil.rmtree(directory, ignore_errors=True)


def is_partially_replaced(directory: Path) -> bool:
    """Return whether `atomic_directory` is moving files into `directory`, or was killed while it did."""
    return any(directory.glob(f"{TEMPORARY_PREFIX}*{_WORK_DIRECTORY_SUFFIX}/old"))


def _serialize_swaps() -> ExitStack:
    """Acquire a lock, so that two commands with the same output, such as a report, do not interleave their moves."""
    stack = ExitStack()
    with suppress(OSError):  # a read-only cache must not prevent the output
        stack.enter_context(FileLock(get_cache_directory() / "swap.lock"))
    return stack


def _swap_files(source: Path, target: Path, backup: Path, obsolete_files: Iterable[Path]) -> None:
    """Move the files of `source` into `target`, and undo every move on an error or an interrupt.

    All old files leave before the first new one arrives, so that not even a killed process leaves a mix.
    """
    names = sorted(file.relative_to(source) for file in source.rglob("*") if not file.is_dir())
    old_files = {*(target / name for name in names), *(file for file in obsolete_files if file.is_file())}
    for file in filter(Path.is_dir, old_files):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(file))
    moves = [(file, backup / str(index)) for index, file in enumerate(sorted(filter(os.path.lexists, old_files)))]
    moves += [(source / name, target / name) for name in names]
    started_count = 0
    try:
        backup.mkdir()
        for origin, destination in moves:
            started_count += 1
            _make_directory(destination.parent)
            origin.rename(destination)
    except BaseException:
        for origin, destination in reversed(moves[:started_count]):
            if not os.path.lexists(origin):
                destination.rename(origin)
        with suppress(FileNotFoundError):
            backup.rmdir()
        raise
    shutil.rmtree(backup.rename(backup.with_name("replaced")), ignore_errors=True)


def _make_directory(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), error.filename) from error


@contextmanager
def attribute_errors_to(path: Path, temporary_path: Path) -> Iterator[None]:
    """Make an `OSError` name `path`, unless it is about an unrelated file, such as an input."""
    try:
        yield
    except OSError as error:
        # The error of a failed write has no `filename`, and that of `shutil.copyfile` has the source's first.
        file = Path(str(error.filename2 or error.filename or temporary_path))
        if file.is_relative_to(temporary_path):
            file = path / file.relative_to(temporary_path)
        elif file in temporary_path.parents or (file.is_relative_to(path.parent) and TEMPORARY_PREFIX in str(file)):
            file = path
        raise OSError(error.errno, error.strerror or str(error), str(file)) from error


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def remove_temporary_files(directory: Path, name_pattern: str = "*") -> None:
    """Remove the files that a killed `atomic_write` left in `directory`. The caller must hold the writers' lock."""
    for path in directory.glob(f"{TEMPORARY_PREFIX}*.{name_pattern}"):
        path.unlink(missing_ok=True)


def is_locked(path: Path) -> bool:
    """Return whether a running process holds the lock file `path`."""
    try:
        if path.exists():
            FileLock(path).acquire(blocking=False).lock.release()
    except Timeout:
        return True
    except OSError:  # a read-only store
        pass
    return False


def get_file_stamp(path: Path) -> list[int]:
    """Return the size, mtime and ctime of `path`. The ctime detects an edit that preserved the other two."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_sources(names: Iterable[str]) -> str:
    """Hash the Python, HTML and CSS sources of `names`, which are files or directories in the package."""
    roots = [PACKAGE_DIRECTORY / name for name in names]
    paths = [path for root in roots for path in (root, *sorted(root.rglob("*")))]
    digests = [hash_file(path) for path in paths if path.suffix in (".py", ".html", ".css")]
    return hashlib.sha256("".join(digests).encode()).hexdigest()
