"""Measure skyablate's training and evaluation: wall time, throughput after the first epoch, and memory."""

import csv
import os
import shlex
import shutil
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from peer import SKYABLATE, time_command

from skyablate.runs.store import list_runs
from skyablate.utils.files import get_cache_directory
from skyablate.utils.processes import freeze_gc_after_imports
from skyablate.utils.progress import Reporter

# Each command starts without cached images. Compiled kernels are kept, since a machine compiles them only once.
KERNEL_CACHE_ENVIRONMENT = {
    "NUMBA_CACHE_DIR": os.environ.get("NUMBA_CACHE_DIR", str(get_cache_directory() / "kernels"))
}
DATA_OVERRIDES = ("data=visdrone", "data.root=.", "wandb.mode=offline")


@dataclass
class TrainingMeasurement:
    seconds: float
    gigabytes: float
    epoch_seconds: list[float]
    result: dict | None = None

    def compute_throughput(self, images_per_epoch: int) -> float:
        return compute_steady_rate(self.epoch_seconds, images_per_epoch)


def compute_steady_rate(epoch_seconds: list[float], images_per_epoch: int) -> float:
    """Return images per second after the first epoch, which also chooses kernels and allocates memory."""
    return images_per_epoch * len(epoch_seconds[1:]) / sum(epoch_seconds[1:])


def read_curves(path: Path) -> list[dict[str, float]]:
    """Return the rows of a run's `curves.csv`, without their empty cells."""
    rows = csv.DictReader(path.read_text().splitlines())
    return [{key: float(value) for key, value in row.items() if value} for row in rows]


def measure_command(command: list, directory: Path, **environment: str) -> tuple[float, float]:
    """Return the seconds that `command` takes, and the peak drop in available GB, which counts shared pages once."""
    readings, stop_event = [psutil.virtual_memory().available], threading.Event()

    def poll_memory() -> None:
        while not stop_event.wait(0.1):
            readings.append(psutil.virtual_memory().available)

    threading.Thread(target=poll_memory, daemon=True).start()
    seconds = time_command(command, directory, **environment)
    stop_event.set()
    return seconds, (readings[0] - min(readings)) / 1e9


def measure_resident_memory(command: list, directory: Path) -> tuple[str, float]:
    """Return the standard output of `command`, and the peak resident GB of its process and all descendants."""
    with tempfile.TemporaryFile("w+") as output:
        process, peak_bytes = psutil.Popen(command, cwd=directory, stdout=output), 0
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                process_tree = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in process_tree))
            time.sleep(0.1)
        if process.returncode:
            sys.exit(f"{shlex.join(map(str, command))} failed")
        output.seek(0)
        return output.read(), peak_bytes / 1e9


def measure_training(directory: Path, *overrides: str) -> TrainingMeasurement:
    """Run and measure `skyablate train` on the dataset that `write_data` wrote to `directory`."""
    for subdirectory in ("runs", "cache"):
        shutil.rmtree(directory / subdirectory, ignore_errors=True)
    command = [SKYABLATE, "train", *DATA_OVERRIDES, *overrides]
    environment = {"SKYABLATE_CACHE": str(directory / "cache"), **KERNEL_CACHE_ENVIRONMENT}
    seconds, gigabytes = measure_command(command, directory, **environment)
    (run,) = list_runs(directory / "runs")
    epoch_seconds = [row["seconds"] for row in read_curves(run.curves)]
    return TrainingMeasurement(seconds, gigabytes, epoch_seconds, run.read_result())


def time_evaluation(weights: Path, overrides: list[str], reporter: Reporter) -> tuple[float, float]:
    """Do the work of `skyablate eval` in a fresh child process. Return the seconds after the imports, and mAP50."""
    with freeze_gc_after_imports():
        import skyablate.inference.backends.torch  # noqa: F401 (otherwise the timed section would import torch)
        from skyablate.evaluation.evaluator import evaluate_source
        from skyablate.inference.loading import resolve_for_evaluation
        from skyablate.runs.job import read_split

    start_time = time.perf_counter()
    source = resolve_for_evaluation(str(weights), Path(), overrides)
    scores, _ = evaluate_source(source, read_split(source.settings, "val"), None, None, reporter)
    return time.perf_counter() - start_time, scores["map50"]
