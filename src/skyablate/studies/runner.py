"""The workflow of a run, sweep or study: plan, check, record, launch and measure. The CLI and the API share it."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from skyablate.config.composer import Composer
from skyablate.config.overrides import get_override_key, is_hydra_override, is_search
from skyablate.config.schema import Settings
from skyablate.data.image_cache import ResizedImageCache
from skyablate.data.labels import count_repairs
from skyablate.data.preprocessing import Preprocessor
from skyablate.errors import SkyablateError
from skyablate.runs.job import Job
from skyablate.runs.run_directory import mark_as_queued
from skyablate.runs.store import is_writable, require_writable
from skyablate.studies.external import score_external_row, update_data_config
from skyablate.studies.launcher import Launcher, plan_gpu_slots
from skyablate.studies.manifest import Manifest, record_plan
from skyablate.studies.measurements import Measurements
from skyablate.studies.planner import Plan, Planner, collect_distinct_jobs
from skyablate.studies.study import Study
from skyablate.studies.task import JobTask, MessageFileReporter, monitor_jobs, prepare_run
from skyablate.studies.workers import preload_training, run_estimation, run_preflight
from skyablate.utils.processes import call_isolated
from skyablate.utils.progress import Reporter


@dataclass(frozen=True)
class SweepOutcome:
    jobs: list[Job]
    manifests: list[Manifest]  # one per plan; empty for debugging runs
    scoring_failures: dict[str, str]  # why a finished run has no scores on a held-out split, by run id
    store: Path

    @property
    def has_failures(self) -> bool:
        return bool(self.scoring_failures) or any(map(get_failure, self.jobs))


def get_failure(job: Job) -> str | None:
    """Return why the launched `job` did not complete, or None if it did. A debugging run stores no result."""
    if job.run.is_finished:
        return None
    if job.run.failure.is_file():
        return job.run.read_failure()
    return None if job.settings.is_debugging else "The run ended without a result."


def _select_pending_jobs(jobs: Sequence[Job]) -> list[Job]:
    """Return the jobs that need training: the unfinished and the damaged ones, and every debugging run."""
    return [job for job in jobs if job.is_pending]


def preflight_jobs(jobs: Sequence[Job], launcher: Launcher, reporter: Reporter) -> Launcher:
    """Raise for any error in `jobs` that can be detected before training.

    Returns `launcher` with its defaults adapted to the jobs: the concurrency on local GPUs, or Slurm's GPU request.
    """
    store = Path(jobs[0].settings.store)
    if not is_writable(store):
        raise SkyablateError(f"store: {store} is not a writable directory.")
    _require_sbatch(launcher)
    reporter.report_progress("Checking jobs", 0, len(jobs))
    # A cluster's login node may lack the devices that its jobs request.
    gpu_memory = call_isolated(run_preflight, jobs, not launcher.is_slurm, reporter=reporter, preload=preload_training)
    for split in {job.inputs["train"]: job.train for job in jobs}.values():
        if repairs := count_repairs(split):
            counts = ", ".join(f"{count:,} {repair}" for repair, count in repairs.items())
            reporter.report_message(f"Training boxes repaired: {counts}. The files are not changed.")
    if launcher.is_slurm:
        gpu_count = max(job.settings.devices * (job.settings.device != "cpu") for job in jobs)
        return launcher.with_gpu_request(gpu_count) if gpu_count else launcher
    if gpu_memory and launcher.is_default and len({(job.settings.device, job.settings.devices) for job in jobs}) == 1:
        gpu_indices = plan_gpu_slots(jobs, gpu_memory)
        if (count := len(gpu_indices)) > 1:
            reporter.report_message(f"Training {count} jobs at a time. hydra/launcher=basic trains one at a time.")
        return launcher.with_gpu_slots(gpu_indices)
    return launcher


def _store_data_config(job: Job) -> None:
    """Make the finished run of `job` read the job's dataset, which has the same train and val, but any test split."""
    settings = job.run.read_settings()
    if settings.data != job.settings.data:
        require_writable(job.run.path)
        options = settings.options | {"data": job.settings.options["data"]}
        job.run.write_settings(settings.model_copy(update={"data": job.settings.data, "options": options}))


def _require_sbatch(launcher: Launcher) -> None:
    if launcher.is_slurm and not shutil.which("sbatch"):
        raise SkyablateError("hydra/launcher=submitit_slurm needs Slurm's sbatch, which is not on the PATH.")


def _make_sweep_directory(store: Path) -> Path:
    return store / ".hydra" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"


@dataclass(frozen=True)
class _MeasurementTask:
    """Hydra's task function for the measurements on a Slurm node."""

    measurements: Measurements
    sweep_directory: Path

    def __call__(self, config: object) -> dict[str, str]:
        return self.measurements.run_pending(MessageFileReporter(self.sweep_directory, 0), has_dedicated_device=True)


def run_measurements(measurements: Measurements, launcher: Launcher, reporter: Reporter) -> dict[str, str]:
    """Call `measurements.run_pending` on the kind of machine that trains: under Slurm, in one more job."""
    if not launcher.is_slurm:
        return measurements.run_pending(reporter)
    if not measurements.is_pending():
        return {}
    _require_sbatch(launcher)
    reporter.report_message("Submitting one job to score and time the finished runs.")
    task = _MeasurementTask(measurements, _make_sweep_directory(measurements.store) / "measurements")
    launcher = launcher if measurements.device == "cpu" else launcher.with_gpu_request(1)
    (failures,) = launcher.run_task(task, [0], task.sweep_directory)
    for message in MessageFileReporter(task.sweep_directory, 0).read_new_messages():
        reporter.report_message(message)
    return failures


def train_jobs(jobs: Sequence[Job], launcher: Launcher, reporter: Reporter) -> None:
    """Train `jobs` with `launcher`. A failure is reported and stored, and the other jobs continue."""
    # Filling the image caches now also detects a corrupt image before the first job trains.
    for job in jobs:
        for split in (job.train, job.scored):
            ResizedImageCache(split, Preprocessor(job.settings), reporter)

    store, is_in_process = Path(jobs[0].settings.store), launcher.name == "basic"
    sweep_directory = _make_sweep_directory(store)
    with (
        mark_as_queued(store, (job.run.id for job in jobs)),
        tempfile.TemporaryDirectory(prefix="skyablate-") as lock_directory,
    ):
        for job in jobs:
            prepare_run(job, reporter)
        task = JobTask(jobs, launcher, reporter if is_in_process else None, sweep_directory, Path(lock_directory))
        with nullcontext() if is_in_process else monitor_jobs(jobs, sweep_directory, reporter):
            # Commands with a common store divide the jobs: each first trains the runs that are not locked.
            results = launcher.run_task(task, range(len(jobs)), sweep_directory)
            if indices := [index for index, is_handled in enumerate(results) if not is_handled]:
                reporter.report_message(f"Waiting for another process, which is training {len(indices)} of these runs.")
                launcher.run_task(replace(task, is_blocking=True), indices, sweep_directory)


class Runner:
    """Plans and runs jobs. The `hydra` overrides in `overrides` select the launcher; the others apply to all jobs.

    `get_notice` returns a line to print before the first job trains, or an empty string.
    """

    def __init__(
        self,
        overrides: Sequence[str],
        config_dirs: Sequence[Path],
        reporter: Reporter,
        get_notice: Callable[[Settings], str],
    ) -> None:
        if is_search(overrides):
            raise SkyablateError("hydra/sweeper applies only to a search: skyablate train -m hydra/sweeper=optuna ...")
        self.launcher = Launcher.from_overrides([override for override in overrides if is_hydra_override(override)])
        self.overrides = [override for override in overrides if not is_hydra_override(override)]
        self.planner = Planner(Composer(config_dirs), self.launcher.is_slurm)
        self.reporter = reporter
        self.get_notice = get_notice
        self._printed_notices = {""}
        self._sets_hydra_directory = bool({"hydra.run.dir", "hydra.sweep.dir"} & set(map(get_override_key, overrides)))

    def plan_sweep(self, *, multirun: bool) -> list[Plan]:
        return [self.planner.plan_sweep(self.overrides, multirun=multirun)]

    def plan_studies(self, studies: Sequence[Study]) -> list[Plan]:
        return [self.planner.plan_study(study, self.overrides) for study in studies]

    def estimate_plans(self, plans: Sequence[Plan]) -> dict[str, dict[str, Any]]:
        """Check `plans`, and return the cost and `seconds` of each pending run by id. Nothing is stored."""
        self._score_external_rows(plans, dry_run=True)
        jobs, _ = self._check_plans(plans)
        if not (pending_jobs := _select_pending_jobs(jobs)):
            return {}
        return call_isolated(run_estimation, pending_jobs, reporter=self.reporter, preload=preload_training)

    def run_plans(self, plans: Sequence[Plan]) -> SweepOutcome:
        """Check `plans`, record their manifests, train, and measure their tables. A failed job does not raise."""
        settings = plans[0].settings
        self._score_external_rows(plans, dry_run=any(job.settings.is_debugging for job in plans[0].jobs))
        jobs, launcher = self._check_plans(plans)
        for job in (job for plan in plans if plan.split for job in plan.jobs if not job.is_pending):
            _store_data_config(job)
        is_debugging = bool(jobs) and jobs[0].settings.is_debugging
        manifests = [] if is_debugging else [record_plan(plan) for plan in plans]
        self.launch_jobs(jobs, launcher)
        if is_debugging:
            self.reporter.report_message(f"Debugging: no result was stored. Logs are in {jobs[0].run.path.parent}")
        else:
            # A concurrent command takes this one's seeds for abandoned until they are queued, and removes them.
            manifests = [record_plan(plan) for plan in plans]
        measurements = Measurements(Path(settings.store), manifests, settings.device, settings.code == "stored")
        failures = run_measurements(measurements, self.launcher, self.reporter)
        return SweepOutcome(jobs, manifests, failures, measurements.store)

    def check_jobs(self, jobs: Sequence[Job]) -> Launcher:
        """Raise if a pending job cannot train; otherwise return the launcher for `launch_jobs`."""
        pending_jobs = _select_pending_jobs(jobs)
        return preflight_jobs(pending_jobs, self.launcher, self.reporter) if pending_jobs else self.launcher

    def launch_jobs(self, jobs: Sequence[Job], launcher: Launcher) -> None:
        """Train the pending jobs in `jobs`, which must be distinct and have passed `check_jobs`."""
        for job in jobs:
            job.run.update_data_root(job.settings)
        if pending_jobs := _select_pending_jobs(jobs):
            if (notice := self.get_notice(pending_jobs[0].settings)) not in self._printed_notices:
                self._printed_notices.add(notice)
                self.reporter.report_message(notice)
            train_jobs(pending_jobs, launcher, self.reporter)

    def _score_external_rows(self, plans: Sequence[Plan], *, dry_run: bool) -> None:
        """Score the files of every split now, so that a bad file stops the command before training starts."""
        for runs in (runs for plan in plans for runs in plan.external_rows.values()):
            splits = list(runs[0].row.paths_by_split)
            for message in score_external_row(runs, splits, self.planner.split_reader, dry_run=dry_run):
                self.reporter.report_message(message)
            for run in () if dry_run else runs:
                update_data_config(run)

    def _check_plans(self, plans: Sequence[Plan]) -> tuple[list[Job], Launcher]:
        jobs = collect_distinct_jobs(plans)
        job_by_mode = {job.settings.is_debugging: job for job in reversed(jobs)}
        if len(job_by_mode) > 1:
            raise SkyablateError(
                f"'{job_by_mode[True].label}' is a debugging run, because a trainer argument shortens it, and "
                f"'{job_by_mode[False].label}' is not. Use a separate command for each kind."
            )
        for first, second in (pair for plan in plans for pair in plan.find_identical_rows()):
            self.reporter.report_message(f"'{second}' builds the same model as '{first}', so they share one run.")
        if self._sets_hydra_directory:
            self.reporter.report_message(
                f"Hydra's output directories contain no runs. Runs are in {plans[0].settings.store}; store= moves them."
            )
        launcher = self.check_jobs(jobs)
        pending_count = len(_select_pending_jobs(jobs))
        self.reporter.report_message(f"Runs: {len(jobs) - pending_count} finished, {pending_count} to train.")
        return jobs, launcher
