"""Measure the memory use of a sweep of 50 jobs, and the time to report and list 1,000 runs.

The 1,000 runs are copies of one real demo run with jittered scores; only their number and size matter here.
"""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from peer import SKYABLATE, time_command
from start_up import TINY_RUN_OVERRIDES

from skyablate.runs.result import FORMAT_VERSION
from skyablate.runs.run_directory import RunDirectory
from skyablate.runs.store import list_runs
from skyablate.studies.manifest import Manifest, RowRuns
from skyablate.studies.study import Study, StudyRow

JOB_COUNT = 50


def measure_sweep_memory(store: Path) -> None:
    """Print the resident memory of a sweep's long-lived processes: the command and its direct children."""
    command = [SKYABLATE, "train", "-m", *TINY_RUN_OVERRIDES, f"seed=range({JOB_COUNT})", f"store={store}"]
    readings, timestamps = [], []
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as sweep:
        process = psutil.Process(sweep.pid)
        for line in sweep.stderr:
            if ": mAP50" in line:
                readings.append(sum(member.memory_info().rss for member in (process, *process.children())) / 1e6)
                timestamps.append(time.perf_counter())
    assert len(readings) == JOB_COUNT
    print(f"Memory after jobs 5, 25 and 49: {', '.join(f'{readings[job - 1]:.0f}' for job in (5, 25, 49))} MB")
    print(f"A job of one step, with scoring, timing and W&B: {np.median(np.diff(timestamps)):.2f} s")


def populate_store(store: Path, template_run: RunDirectory, row_count: int, seed_count: int) -> None:
    rng, result = np.random.default_rng(0), template_run.read_result()
    rows = {}
    for row in range(row_count):
        rows[f"row {row}"] = RowRuns(recipe=str(row), runs={seed: f"{row:06}{seed:06}" for seed in range(seed_count)})
        for run_id in rows[f"row {row}"].runs.values():
            run = RunDirectory(store / run_id)
            run.path.mkdir(parents=True)
            for path in (template_run.config, template_run.curves, template_run.detections):
                os.link(path, run.path / path.name)
            scores = {key: result[key] + rng.normal(0, 0.005) for key in ("map50", "map50_95", "miss_rate", "fps")}
            run.write_result({**result, **scores})
    study = Study(name="large", rows=[StudyRow(name=name) for name in rows])
    manifest = Manifest(format_version=FORMAT_VERSION, key="large", study=study, departures=[], rows=rows)
    (store / "studies").mkdir()
    (store / "studies" / "large.json").write_text(manifest.model_dump_json())


def measure_report_times(directory: Path) -> None:
    time_command([SKYABLATE, "train", "wandb.mode=offline", f"store={directory / 'one'}"], Path())
    (template_run,) = list_runs(directory / "one")
    for row_count, seed_count in ((10, 100), (100, 10), (334, 3)):
        store = directory / "large"
        populate_store(store, template_run, row_count, seed_count)
        report_seconds = time_command([SKYABLATE, "report", "--store", store], Path())
        listing_seconds = time_command([SKYABLATE, "runs", "--store", store], Path())
        print(f"{row_count} rows of {seed_count} seeds: report {report_seconds:.1f} s, runs {listing_seconds:.1f} s")
        shutil.rmtree(store)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_path:
        measure_sweep_memory(Path(temporary_path, "sweep"))
        measure_report_times(Path(temporary_path))
