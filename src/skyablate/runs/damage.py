"""Finds the damaged files of a run, and repairs the run with the least loss."""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path

from skyablate.config.schema import Settings
from skyablate.errors import SkyablateError
from skyablate.runs.run_directory import DamagedFileError, RunDirectory
from skyablate.utils.files import write_text

BACKUP_SUFFIX = ".bak"
# Every release has stored these keys of `result.json`, and tables read them.
RESULT_KEYS = (
    *("map50", "map50_95", "false_detection_rate", "miss_rate", "ap50_per_class", "parameters", "gflops", "latency"),
    *("train_seconds", "classes", "split", "protocol", "demo", "inputs", "provenance"),
)


def find_damage(run: RunDirectory, stored_settings: Settings | None = None) -> SkyablateError | None:
    """Return the error for the first damaged file of the finished `run`, or None if it is intact.

    A caller that has read the `stored_settings` passes them, because parsing a config is the slowest check.
    """
    checks: list[Callable[[RunDirectory], object]] = [RunDirectory.read_result]
    checks += [] if _has_only_results(run) else [_check_result, check_weights, _check_detections, _check_provenance]
    checks += [] if stored_settings else [RunDirectory.read_settings]
    return next(filter(None, (_catch_damage(check, run) for check in checks)), None)


def check_weights(run: RunDirectory) -> None:
    """Raise unless the file has the size that its safetensors header declares."""
    try:
        file_size = run.weights.stat().st_size
        with run.weights.open("rb") as file:
            header_size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(header_size, file_size)))
        data_size = max((entry["data_offsets"][1] for entry in header.values() if "data_offsets" in entry), default=0)
    except FileNotFoundError:
        if _has_only_results(run):
            raise SkyablateError(
                f"{run.weights} is missing. To train the run again, delete {run.result} and repeat its command."
            ) from None
        raise DamagedFileError(run.weights) from None
    except (ValueError, AttributeError, TypeError):
        raise DamagedFileError(run.weights, "its header is invalid") from None
    if file_size != (expected_size := 8 + header_size + data_size):
        raise DamagedFileError(run.weights, f"it has {file_size:,} of {expected_size:,} bytes")


def repair_run(run: RunDirectory, settings: Settings) -> list[str]:
    """Rewrite or set aside the damaged files of `run`, and return one message for each. Hold the run's lock.

    The run is then intact, or unfinished: it is scored again from its checkpoint or its weights, or trained again.
    """
    messages = []

    def set_aside(path: Path) -> None:
        if path.is_file():
            path.replace(path.with_name(path.name + BACKUP_SUFFIX))

    def is_damaged(check: Callable[[RunDirectory], object]) -> bool:
        if error := _catch_damage(check, run):
            messages.append(f"{error.problem} Repairing the run.")
        return bool(error)

    if (run.is_finished or run.config.exists()) and is_damaged(RunDirectory.read_settings):
        run.write_settings(settings)
    if _has_only_results(run):
        if is_damaged(RunDirectory.read_result):
            set_aside(run.result)
        return messages
    if is_damaged(_check_provenance):
        set_aside(run.provenance)
    has_result = run.is_finished and not is_damaged(_check_result)
    if has_result and not run.provenance.is_file():
        write_text(run.provenance, json.dumps(run.read_result()["provenance"], indent=2) + "\n")
    has_damaged_weights = (run.is_finished or run.weights.exists()) and is_damaged(check_weights)
    if has_result and not has_damaged_weights and not is_damaged(_check_detections):
        return messages
    # The result goes first, so that an interruption here leaves an unfinished run.
    set_aside(run.result)
    if has_damaged_weights:
        set_aside(run.weights)
    if is_damaged(_check_checkpoint):
        set_aside(run.checkpoint)
    return messages


def _has_only_results(run: RunDirectory) -> bool:
    """Return whether `run` was reduced to what a report reads, as in a store that is shared without its models."""
    return run.is_finished and not any(path.exists() for path in (run.weights, run.checkpoint, run.provenance))


def _catch_damage(check: Callable[[RunDirectory], object], run: RunDirectory) -> DamagedFileError | None:
    try:
        check(run)
    except DamagedFileError as error:
        return error
    return None


def _check_result(run: RunDirectory) -> None:
    result = run.read_result()
    if missing_keys := [key for key in RESULT_KEYS if key not in result]:
        raise DamagedFileError(run.result, f"it has no '{missing_keys[0]}'")


def _check_detections(run: RunDirectory) -> None:
    if not zipfile.is_zipfile(run.detections):
        raise DamagedFileError(run.detections)


def _check_provenance(run: RunDirectory) -> None:
    if run.provenance.is_file():
        run.read_provenance()


def _check_checkpoint(run: RunDirectory) -> None:
    if run.checkpoint.is_file():
        try:
            with zipfile.ZipFile(run.checkpoint) as archive:
                is_intact = archive.testzip() is None
        except (zipfile.BadZipFile, EOFError, ValueError):
            is_intact = False
        if not is_intact:
            raise DamagedFileError(run.checkpoint)
