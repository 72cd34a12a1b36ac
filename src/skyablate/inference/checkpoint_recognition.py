"""Names the model in a `.pt` file as overrides, without importing torch into the calling process."""

from collections.abc import Callable
from pathlib import Path

from skyablate.data.file_cache import parse_with_disk_cache
from skyablate.utils.files import hash_sources
from skyablate.utils.processes import call_isolated
from skyablate.utils.progress import Reporter


def read_checkpoint_overrides(
    path: Path, *, in_process: bool = False, preload: Callable[[], None] | None = None
) -> list[str]:
    """Return the overrides that build the model in `path`. They are cached until the file or its reader changes.

    A child process reads the file, because torch takes seconds and 0.6 GB in a command that only waits for another
    process. `in_process` is for a caller that imports torch anyway, and `preload` is that of `call_isolated`.
    """

    def recognize(path: Path) -> list[str]:
        if in_process:
            return _recognize(path, Reporter())
        return call_isolated(_recognize, path, reporter=Reporter(), preload=preload)

    reader_version = [int(hash_sources(["models/checkpoints"])[:12], 16)]
    return parse_with_disk_cache("checkpoints", path.parent, {path.name: path}, recognize, reader_version)[path.name]


def _recognize(path: Path, reporter: Reporter) -> list[str]:
    from skyablate.models.checkpoints import recognize_checkpoint

    return recognize_checkpoint(path)
