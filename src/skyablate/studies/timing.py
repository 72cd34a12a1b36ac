"""The speed of a table's rows, which are timed together after their training has ended."""

from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from skyablate.config.schema import StrictConfigModel
from skyablate.errors import SkyablateError
from skyablate.runs.run_directory import RunDirectory
from skyablate.runs.store import require_writable
from skyablate.studies.manifest import Manifest
from skyablate.studies.splits import SplitReader
from skyablate.studies.workers import LoadOptions, preload_training, run_timing
from skyablate.utils.files import write_text
from skyablate.utils.processes import call_isolated
from skyablate.utils.progress import Reporter

TIMING_DIRECTORY = "timings"


class StudyTiming(StrictConfigModel):
    """The file `<store>/timings/<manifest key>.json`, which the table's splits share."""

    device: str
    fps_by_run_id: dict[str, list[float]]  # one value per round; the runs of a row share the row's rounds


def get_timing_path(store: Path, manifest: Manifest) -> Path:
    return store / TIMING_DIRECTORY / f"{manifest.base_key}.json"


def read_timing(store: Path, manifest: Manifest) -> StudyTiming | None:
    """Return the stored timing of `manifest`, or None if it is missing, damaged, or lacks a finished run."""
    finished_ids = {run_id for run_id in manifest.run_ids if RunDirectory(store / run_id).is_finished}
    with suppress(OSError, ValueError):
        timing = StudyTiming.model_validate_json(get_timing_path(store, manifest).read_bytes())
        if finished_ids <= timing.fps_by_run_id.keys():
            return timing
    return None


def needs_timing(store: Path, manifest: Manifest) -> bool:
    """Return whether `manifest` has no current timing, and has stored weights to time."""
    runs = (RunDirectory(store / run_id) for run_id in manifest.run_ids)
    return any(run.is_finished and run.weights.is_file() for run in runs) and not read_timing(store, manifest)


def time_rows(
    store: Path, manifest: Manifest, split_reader: SplitReader, options: LoadOptions, reporter: Reporter
) -> None:
    """Time the first finished run of each row of `manifest` in one child process, and store the timing."""
    path = get_timing_path(store, manifest)
    require_writable(path.parent)
    path.parent.mkdir(exist_ok=True)
    # Two commands that end together would otherwise slow each other's measurement.
    with FileLock(path.parent / ".lock"):
        if read_timing(store, manifest):
            return
        runs_by_recipe: dict[str, list[RunDirectory]] = {}  # rows that build the same model are timed once
        for row in manifest.trained_rows:
            for run in (RunDirectory(store / run_id) for run_id in row.runs.values()):
                if run.is_finished:
                    runs_by_recipe.setdefault(row.recipe, []).append(run)
        timed_runs = [_find_run_with_weights(runs) for runs in runs_by_recipe.values()]
        splits = [split_reader.read_split(settings := run.read_settings(), settings.split) for run in timed_runs]
        device_name, fps_by_row = call_isolated(
            run_timing, timed_runs, splits, options, reporter=reporter, preload=preload_training
        )
        fps_by_run_id = {
            run.id: fps for runs, fps in zip(runs_by_recipe.values(), fps_by_row, strict=True) for run in runs
        }
        write_text(path, StudyTiming(device=device_name, fps_by_run_id=fps_by_run_id).model_dump_json() + "\n")


def _find_run_with_weights(runs: list[RunDirectory]) -> RunDirectory:
    for run in runs:
        if run.weights.is_file():
            return run
    raise SkyablateError(f"{runs[0].weights} is missing.")
