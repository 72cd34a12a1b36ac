"""Runs one job in the process that the launcher chose, and reports the job's progress to the command."""

import json
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import Timeout
from omegaconf import DictConfig

from skyablate.errors import SkyablateError, format_error
from skyablate.runs.damage import repair_run
from skyablate.runs.job import Job, ProcessPlacement
from skyablate.studies.launcher import Launcher, acquire_device_slot, wait_for_requeue_on_sigterm
from skyablate.studies.workers import preload_training, run_training
from skyablate.utils.files import remove_temporary_files, write_text
from skyablate.utils.processes import exit_when_parent_exits, run_in_subprocesses
from skyablate.utils.progress import TRAINING_STAGE, Reporter

POLL_INTERVAL_SECONDS = 1


@dataclass(frozen=True)
class JobTask:
    """Hydra's task function: locks a run, trains it in child processes, and stores any failure."""

    jobs: Sequence[Job]
    launcher: Launcher
    reporter: Reporter | None  # None if the task runs outside the command's process
    sweep_directory: Path  # on the store's file system, which a Slurm node shares
    lock_directory: Path
    is_blocking: bool = False  # whether to wait for a run that another process has locked
    command_pid: int = field(default_factory=os.getpid)

    def __call__(self, config: DictConfig) -> bool:
        """Run the job with the index `config.job`. Return False if another process holds the run's lock."""
        job = self.jobs[config.job]
        if self.launcher.name == "joblib":  # its workers would keep training after the command is killed
            exit_when_parent_exits(self.command_pid)
        try:
            # `skyablate runs` briefly acquires this lock to read the run state, so a non-blocking acquire could fail.
            with job.run.get_lock().acquire(timeout=-1 if self.is_blocking else 0.2):
                if not job.run.is_finished:
                    self._run_attempt(job, config.job)
        except Timeout:
            return False
        return True

    def _run_attempt(self, job: Job, job_index: int) -> None:
        reporter, prefix = self.reporter or Reporter(), _format_prefix(self.jobs, job_index)
        reporter.begin_job(job_index, len(self.jobs))
        reporter.report_message(f"{prefix} ({job.run.id})")
        failure = None
        try:
            job.run.failure.unlink(missing_ok=True)
            if job.settings.is_debugging:
                for path in (job.run.checkpoint, job.run.curves, job.run.log):
                    path.unlink(missing_ok=True)
            remove_temporary_files(job.run.path)
            job.run.write_settings(job.settings)
            self._train_job(job, self.reporter or MessageFileReporter(self.sweep_directory, job_index))
        except (SkyablateError, OSError) as error:
            failure = format_error(error)
            with suppress(OSError):  # `error` may be a full disk
                write_text(job.run.failure, f"{failure}\n")
        reporter.report_message(prefix + _format_outcome(job, failure))

    def _train_job(self, job: Job, reporter: Reporter) -> None:
        launcher = self.launcher
        with (
            wait_for_requeue_on_sigterm() if launcher.is_slurm else nullcontext(),
            acquire_device_slot(self.lock_directory, launcher.slot_count) as slot,
            tempfile.TemporaryDirectory(prefix="skyablate-") as rendezvous_directory,
        ):
            gpu_index = launcher.slot_gpus[slot] if launcher.slot_gpus else None
            paths = f"{rendezvous_directory}/ranks", str(self.lock_directory)
            arguments = [
                (job, ProcessPlacement(slot, launcher.slot_count, gpu_index, rank, *paths))
                for rank in range(job.settings.devices)
            ]
            run_in_subprocesses(
                run_training, arguments, reporter=reporter, preload=preload_training, log_path=job.run.log
            )


def prepare_run(job: Job, reporter: Reporter) -> None:
    """Repair the run of the pending `job` and prepare its attempt, unless another process is training it."""
    with suppress(Timeout), job.run.get_lock().acquire(timeout=0.2):
        for message in repair_run(job.run, job.settings):
            reporter.report_message(message)
    job.run.prepare_attempt(job.settings)


class MessageFileReporter(Reporter):
    """Passes the messages of job `job_index` from another process or machine to the command, as JSON lines."""

    def __init__(self, directory: Path, job_index: int) -> None:
        self.path, self._read_offset = directory / f"messages-{job_index}.jsonl", 0

    def report_message(self, message: str) -> None:
        with suppress(OSError), self.path.open("a") as file:  # the run's log has the message too
            file.write(json.dumps(message) + "\n")

    def read_new_messages(self) -> list[str]:
        lines = self.path.read_bytes()[self._read_offset :].split(b"\n")[:-1] if self.path.is_file() else []
        self._read_offset += sum(len(line) + 1 for line in lines)
        return [json.loads(line) for line in lines]


@contextmanager
def monitor_jobs(jobs: Sequence[Job], sweep_directory: Path, reporter: Reporter) -> Iterator[None]:
    """Poll the store during the block, and report the states, messages and completed epochs of `jobs`."""
    states = ["queued"] * len(jobs)
    message_files = [MessageFileReporter(sweep_directory, index) for index in range(len(jobs))]
    stop_event = threading.Event()

    def poll_store() -> None:
        for index, job in enumerate(jobs):
            if states[index] == "finished":
                continue
            state, prefix = job.run.get_state(), _format_prefix(jobs, index)
            if state == "running" != states[index]:
                reporter.report_message(f"{prefix} ({job.run.id})")
            for message in message_files[index].read_new_messages() if state != "queued" else ():
                reporter.report_message(f"{prefix}: {message}")
            if state in ("finished", "failed") and state != states[index]:
                failure = job.run.read_failure() if state == "failed" else None
                reporter.report_message(prefix + _format_outcome(job, failure))
            states[index] = state
        epoch_count = sum(
            job.settings.epochs if state in ("finished", "failed") else job.run.count_completed_epochs()
            for job, state in zip(jobs, states, strict=True)
        )
        ended_count = states.count("finished") + states.count("failed")
        detail = f"{ended_count} of {len(jobs)} jobs ended, {states.count('running')} running"
        reporter.report_progress(TRAINING_STAGE, epoch_count, sum(job.settings.epochs for job in jobs), detail)

    def poll_until_stopped() -> None:
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            with suppress(OSError):  # a file was deleted between two reads; the next poll corrects the state
                poll_store()

    thread = threading.Thread(target=poll_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
    poll_store()


def _format_prefix(jobs: Sequence[Job], job_index: int) -> str:
    return f"[{job_index + 1}/{len(jobs)}] {jobs[job_index].label}"


def _format_outcome(job: Job, failure: str | None) -> str:
    if job.run.is_finished:
        result = job.run.read_result()
        return f": mAP50 {100 * result['map50']:.1f} after {result['train_seconds']:.0f} s."
    outcome = ": the debugging run has ended." if failure is None else f" FAILED: {failure}"
    return f"{outcome} The log is {job.run.log}"
