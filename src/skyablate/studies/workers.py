"""The functions that run in child processes. Each imports torch only when it is called."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from skyablate.records import Split
from skyablate.runs.job import GpuMemory, Job, ProcessPlacement
from skyablate.runs.run_directory import RunDirectory
from skyablate.utils.progress import Reporter

if TYPE_CHECKING:
    from skyablate.evaluation.evaluator import Evaluation
    from skyablate.inference.loading import ModelSource


@dataclass(frozen=True)
class LoadOptions:
    """How finished runs are loaded for scoring and timing."""

    device: str | None = None  # None selects the CPU for runs with `device=cpu`, and `auto` for the others
    use_stored_code: bool = False  # `code=stored`


def preload_training() -> None:
    """Import the training code in the fork server, so that no child repeats the imports."""
    import skyablate.training.preload  # noqa: F401


def run_preflight(jobs: Sequence[Job], is_local: bool, reporter: Reporter) -> GpuMemory | None:
    from skyablate.training.preflight import check_jobs

    return check_jobs(jobs, is_local, reporter)


def run_estimation(jobs: Sequence[Job], reporter: Reporter) -> dict[str, dict[str, Any]]:
    from skyablate.training.estimate import estimate_jobs

    return estimate_jobs(jobs, reporter)


def run_training(job: Job, placement: ProcessPlacement, reporter: Reporter) -> None:
    from skyablate.training.train import train_job

    train_job(job, placement, reporter)


def run_scoring(
    run: RunDirectory, split: Split, confidence: float | None, options: LoadOptions, reporter: Reporter
) -> "Evaluation":
    """Evaluate the weights of `run` on `split`. The error rates use `confidence`, or by default the run's setting."""
    from skyablate.evaluation.evaluator import evaluate_source

    (source,) = _resolve_runs([run], options)
    if confidence is not None:
        source = source.with_scoring(confidence=confidence)
    return evaluate_source(source, split, None, None, reporter)


def run_timing(
    runs: Sequence[RunDirectory], splits: Sequence[Split], options: LoadOptions, reporter: Reporter
) -> tuple[str, list[list[float]]]:
    from skyablate.evaluation.interleaved_timing import time_models

    return time_models(_resolve_runs(runs, options), splits, reporter)


def _select_default_device(runs: Sequence[RunDirectory]) -> str:
    """Return `cpu` if all `runs` requested it, and otherwise `auto`: this machine may lack the GPU that they used."""
    return "cpu" if all(run.read_settings().device == "cpu" for run in runs) else "auto"


def _resolve_runs(runs: Sequence[RunDirectory], options: LoadOptions) -> list["ModelSource"]:
    from skyablate.inference.loading import resolve_for_evaluation

    overrides = [f"device={options.device or _select_default_device(runs)}", *["code=stored"] * options.use_stored_code]
    return [resolve_for_evaluation(str(run.path.absolute()), run.path.parent, overrides) for run in runs]
