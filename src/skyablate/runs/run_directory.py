"""The files and the state of one run."""

import json
import math
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml
from filelock import BaseFileLock, FileLock, Timeout

from skyablate.config.schema import Settings
from skyablate.errors import SkyablateError, collapse_whitespace
from skyablate.runs.result import FORMAT_VERSION
from skyablate.utils.files import is_locked, write_text

QUEUE_DIRECTORY = ".queues"
YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class DamagedFileError(SkyablateError):
    """A file of a run is missing or corrupt. `runs.damage.repair_run` removes the cause."""

    def __init__(self, path: Path, detail: str = "") -> None:
        super().__init__(path, detail)
        self.problem = f"{path} is {'damaged' if path.exists() else 'missing'}{': ' if detail else ''}{detail}."

    def __str__(self) -> str:
        return (
            f"{self.problem} Repeat the run's train or study command to repair it. If that command gives another run "
            "id, as after an upgrade or an edit of your code, use the new run, or add the overrides that it prints."
        )


@dataclass(frozen=True)
class _RunFile:
    """A descriptor for the path of the file `name` in a run directory."""

    name: str

    def __get__(self, run: "RunDirectory | None", owner: type) -> Path:
        return run.path / self.name if run else Path(self.name)


@dataclass(frozen=True)
class RunDirectory:
    """The directory `<store>/<id>` of one run."""

    path: Path

    config = _RunFile("config.yaml")
    checkpoint = _RunFile("last.ckpt")
    weights = _RunFile("weights.safetensors")
    log = _RunFile("train.log")
    curves = _RunFile("curves.csv")
    detections = _RunFile("detections.npz")
    provenance = _RunFile("provenance.json")
    code = _RunFile("code")  # a directory with a copy of the user's modules
    failure = _RunFile("failure.txt")  # the error message, if the last attempt failed
    result = _RunFile("result.json")  # written last, so it exists if and only if the run is finished

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def is_finished(self) -> bool:
        return self.result.is_file()

    def get_lock(self) -> BaseFileLock:
        """Return the lock that is held while the run trains. The OS releases it if its process dies."""
        return FileLock(self.path / ".lock")

    def get_state(self) -> Literal["finished", "running", "failed", "queued", "interrupted", "new"]:
        """Derive the run's state from its files and locks. A `new` run is not in the store."""
        if not self.is_finished and is_locked(self.path / ".lock"):
            return "running"
        if self.is_finished:
            return "finished"
        if self.failure.is_file():
            return "failed"
        if self._is_queued():
            return "queued"
        return "interrupted" if self.config.is_file() else "new"

    def prepare_attempt(self, settings: Settings) -> None:
        """Store `settings` if the run is new, and delete the failure of its last attempt."""
        with suppress(Timeout), self.get_lock().acquire(blocking=False):  # otherwise the lock's owner does both
            if not self.config.is_file():
                self.write_settings(settings)
            self.failure.unlink(missing_ok=True)

    def update_data_root(self, settings: Settings) -> None:
        """Store `settings.data` if the stored `data.root` no longer exists. Reports and `eval` read images from it."""
        with suppress(SkyablateError, OSError):  # a finished run is usable without the update
            stored_settings = self.read_settings()
            if "root" in stored_settings.data and not Path(stored_settings.data["root"]).is_dir():
                self.write_settings(stored_settings.model_copy(update={"data": settings.data}))

    def count_completed_epochs(self) -> int:
        return self.curves.read_bytes().count(b"\n") - 1 if self.curves.is_file() else 0

    def read_failure(self) -> str:
        return self.failure.read_text(encoding="utf-8").strip()

    def write_settings(self, settings: Settings) -> None:
        write_text(self.config, settings.to_yaml())

    def read_settings(self) -> Settings:
        try:
            values = yaml.load(self.config.read_bytes(), YAML_LOADER)
            return Settings.from_stored_dict(values, source="")
        except FileNotFoundError:
            raise DamagedFileError(self.config) from None
        except (yaml.YAMLError, SkyablateError) as error:
            raise DamagedFileError(self.config, collapse_whitespace(error).removesuffix(".")) from None

    def read_provenance(self) -> list[dict[str, Any]]:
        try:
            attempts = json.loads(self.provenance.read_bytes())
            if attempts and all(isinstance(attempt["code"], dict) and attempt["precision"] for attempt in attempts):
                return attempts
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            pass
        raise DamagedFileError(self.provenance)

    def write_result(self, result: dict[str, Any]) -> None:
        """Write `result`, the value of `StoredResult.to_dict`, which marks the run as finished."""
        write_text(self.result, json.dumps({"format_version": FORMAT_VERSION, **result}, indent=2) + "\n")

    def read_result(self) -> dict[str, Any]:
        try:
            result = json.loads(self.result.read_bytes())
            is_newer = result["format_version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError):
            raise DamagedFileError(self.result) from None
        if is_newer:
            raise SkyablateError(f"{self.result} has format {result['format_version']}, which needs a newer skyablate.")
        if not (isinstance(score := result.get("map50"), int | float) and math.isfinite(score)):
            raise DamagedFileError(self.result, "it has a missing or invalid value for 'map50'")
        return result

    def _is_queued(self) -> bool:
        for queue_path in _list_queues(self.path.parent):
            with suppress(FileNotFoundError):  # its command has just exited
                if self.id in queue_path.read_text().split() and is_locked(queue_path.with_suffix(".lock")):
                    return True
        return False


@contextmanager
def mark_as_queued(store: Path, run_ids: Iterable[str]) -> Iterator[None]:
    """List `run_ids` in a queue file during the block. A queue file is valid only while its lock is held."""
    queue_path = store / QUEUE_DIRECTORY / f"{uuid.uuid4().hex}.txt"
    queue_path.parent.mkdir(parents=True, exist_ok=True)
    for other_path in _list_queues(store):
        if not is_locked(other_path.with_suffix(".lock")):
            _remove_queue(other_path)
    with FileLock(queue_path.with_suffix(".lock")):
        try:
            write_text(queue_path, "\n".join(run_ids))
            yield
        finally:
            _remove_queue(queue_path)


def _list_queues(store: Path) -> list[Path]:
    return list((store / QUEUE_DIRECTORY).glob("[!.]*.txt"))


def _remove_queue(queue_path: Path) -> None:
    queue_path.unlink(missing_ok=True)
    queue_path.with_suffix(".lock").unlink(missing_ok=True)
