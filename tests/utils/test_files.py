import errno
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from skyablate.errors import format_error
from skyablate.utils.files import atomic_directory, atomic_write, is_partially_replaced, write_text

OLD = {"a.txt": "old", "sub/b.txt": "old", "obsolete.txt": "old", "notes.md": "the user's"}
NEW = {"a.txt": "new", "sub/b.txt": "new", "c.txt": "new"}
MOVE_COUNT = 6  # three old files leave, and three new ones arrive


def write_files(directory, contents):
    for name, text in contents.items():
        write_text(directory / name, text)


def read_files(directory):
    return {file.relative_to(directory).as_posix(): file.read_text() for file in directory.rglob("*") if file.is_file()}


def test_atomic_directory_replaces_the_output_and_keeps_other_files(tmp_path, monkeypatch):
    write_files(tmp_path, OLD)
    monkeypatch.chdir(tmp_path)
    with atomic_directory(Path(), [Path("obsolete.txt")]) as directory:
        write_files(directory, NEW)
        assert Path("a.txt").read_text() == "old"
    assert read_files(Path.cwd()) == {**NEW, "notes.md": "the user's"}


def test_atomic_directory_creates_nothing_until_the_block_succeeds(tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic_directory(tmp_path / "out") as directory:
        write_files(directory, NEW)
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
    with atomic_directory(tmp_path / "out") as directory:
        write_files(directory, NEW)
    assert read_files(tmp_path) == {f"out/{name}": text for name, text in NEW.items()}


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize("move_index", range(MOVE_COUNT))
def test_atomic_directory_restores_the_old_files_after_an_interrupt(tmp_path, monkeypatch, move_index, is_moved):
    write_files(tmp_path, OLD)
    rename, indices = Path.rename, iter(range(100))

    def rename_or_interrupt(origin, destination):
        is_interrupted = next(indices) == move_index
        if is_moved or not is_interrupted:
            rename(origin, destination)
        if is_interrupted:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", rename_or_interrupt)
    with pytest.raises(KeyboardInterrupt), atomic_directory(tmp_path, [tmp_path / "obsolete.txt"]) as directory:
        write_files(directory, NEW)
    assert read_files(tmp_path) == OLD


def test_atomic_directory_marks_and_repairs_a_killed_swap(tmp_path):
    write_files(tmp_path, {"a.txt": "old", "b.txt": "old"})
    program = """
import os, sys
from pathlib import Path
from skyablate.utils.files import atomic_directory
out, rename = Path(sys.argv[1]), Path.rename
Path.rename = lambda origin, target: os._exit(1) if target == out / "b.txt" else rename(origin, target)
with atomic_directory(out) as directory:
    for name in ("a.txt", "b.txt"):
        (directory / name).write_text("new")
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=False)
    assert [file.read_text() for file in tmp_path.glob("*.txt")] == ["new"]
    assert is_partially_replaced(tmp_path)
    with atomic_directory(tmp_path) as directory:
        write_files(directory, NEW)
    assert read_files(tmp_path) == NEW


def test_atomic_directory_never_replaces_a_subdirectory(tmp_path):
    write_files(tmp_path, {"a.txt/notes.md": "the user's"})
    with pytest.raises(IsADirectoryError), atomic_directory(tmp_path) as directory:
        write_files(directory, NEW)
    assert read_files(tmp_path) == {"a.txt/notes.md": "the user's"}


@pytest.mark.parametrize("open_output", [atomic_write, atomic_directory])
def test_atomic_outputs_name_the_requested_path_in_errors(tmp_path, open_output):
    for has_filename in (False, True):
        with pytest.raises(OSError, match="No space") as raised, open_output(tmp_path / "out") as temporary_path:
            raise OSError(errno.ENOSPC, "No space left on device", str(temporary_path) if has_filename else None)
        assert format_error(raised.value) == f"{tmp_path / 'out'}: No space left on device."
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError) as raised, open_output(tmp_path / "file/out"):
        pass
    assert format_error(raised.value) == f"{tmp_path / 'file/out'}: Not a directory."


def test_atomic_directory_serializes_concurrent_writers(tmp_path):
    def write_output(version):
        with atomic_directory(tmp_path / "out") as directory:
            for index in range(20):
                (directory / f"{index}.txt").write_text(str(version))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_output, range(12)))
    contents = read_files(tmp_path)
    assert (len(contents), len(set(contents.values()))) == (20, 1)
