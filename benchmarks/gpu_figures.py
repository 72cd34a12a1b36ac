"""The figures that `check_gpu.py` reads from the files of finished runs and tests."""

import json
import re
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from defusedxml import ElementTree
from measuring import compute_steady_rate, read_curves


def read_first_step_time(run_directory: Path) -> float | None:
    match = re.search(r"First step finished at (\d+\.\d+)", (run_directory / "train.log").read_text("utf-8"))
    return float(match[1]) if match else None


def read_run_metrics(store: Path, start_time: float, images_per_epoch: int, timed_epoch: int | None) -> dict[str, Any]:
    """Return the figures of the only run in `store`: of the validation after `timed_epoch`, or else of training."""
    (result_path,) = store.glob("*/result.json")
    result, rows = json.loads(result_path.read_bytes()), read_curves(result_path.with_name("curves.csv"))
    first_step_time = read_first_step_time(result_path.parent)
    epoch_seconds = [row["seconds"] for row in rows]
    figures = {"first_step_seconds": first_step_time and first_step_time - start_time, "epoch_seconds": epoch_seconds}
    if timed_epoch:
        return figures | {key: rows[timed_epoch - 1].get(key) for key in ("val_seconds", "map50")}
    return figures | {
        "images_per_s": compute_steady_rate(epoch_seconds, images_per_epoch),
        "data_wait_share": sum(row["data_wait_seconds"] for row in rows[1:]) / sum(epoch_seconds[1:]),
        "data_wait_share_with_first_epoch": result["data_wait_share"],
        "peak_gpu_memory_mb": result.get("peak_gpu_memory_mb"),
        "train_step": result.get("train_step"),
        "precision": result["provenance"][-1]["precision"],
    }


class TrainingIntervals:
    """When each run in `store` trained: from its first step until `update` first sees its last epoch in the curves."""

    def __init__(self, store: Path, epochs: int) -> None:
        self.store, self.epochs = store, epochs
        self.by_run: dict[Path, tuple[float, float]] = {}

    def update(self) -> None:
        for path in self.store.glob("*/curves.csv"):
            if path.parent not in self.by_run and len(rows := read_curves(path)) == self.epochs:
                end_time = path.stat().st_mtime - rows[-1].get("val_seconds", 0)
                start_time = read_first_step_time(path.parent) or end_time - sum(row["seconds"] for row in rows)
                self.by_run[path.parent] = (start_time, end_time)


def summarize_overlap(intervals: list[tuple[float, float]], images_per_job: int) -> dict[str, float]:
    """Return the images per second of all jobs over the time in which any trained, and the most jobs at one time."""
    events = sorted([(start, 1) for start, _ in intervals] + [(end, -1) for _, end in intervals])
    job_counts = list(accumulate(change for _, change in events))
    durations = [end - start for (start, _), (end, _) in pairwise(events)]
    seconds = sum(duration for duration, job_count in zip(durations, job_counts, strict=False) if job_count)
    return {
        "training_seconds": seconds,
        "aggregate_images_per_s": images_per_job * len(intervals) / seconds,
        "max_concurrent_jobs": max(job_counts),
    }


def read_test_counts(junit_path: Path) -> dict[str, Any]:
    """Return the test counts of a JUnit XML report, and the message of each failure or error."""
    cases = list(ElementTree.parse(junit_path).iter("testcase"))
    failures = {
        f"{case.get('classname')}::{case.get('name')}": problem.get("message", "")[:300]
        for case in cases
        for problem in case
        if problem.tag in ("failure", "error")
    }
    skipped_count = sum(case.find("skipped") is not None for case in cases)
    passed_count = sum(not {child.tag for child in case} & {"failure", "error", "skipped"} for case in cases)
    return {"passed": passed_count, "failed": len(failures), "skipped": skipped_count, "failures": failures}
