"""Terminal output: results go to stdout, and progress to stderr."""

import json
import sys
import time
from datetime import timedelta
from typing import Any, Self

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.text import Text

from skyablate.utils.progress import TRAINING_STAGE, Reporter

LOG_INTERVAL_SECONDS = 30
NON_TERMINAL_WIDTH = 120


def print_renderable(renderable: RenderableType) -> None:
    console = Console()
    # A file or a pipe has no width, and Rich's default of 80 would truncate numbers.
    if not console.is_terminal:
        console.width = NON_TERMINAL_WIDTH
    console.print(renderable)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


class _EtaEstimator:
    """Estimates the remaining time from the rate since `initial_count`, because a resumed run does not start at 0."""

    def __init__(self, initial_count: float) -> None:
        self.start_time, self.initial_count = time.monotonic(), initial_count

    def format_remaining_time(self, completed: float, total: float) -> str:
        if completed <= self.initial_count:
            return ""
        seconds = (time.monotonic() - self.start_time) * (total - completed) / (completed - self.initial_count)
        return f"{timedelta(seconds=round(seconds))} left"


class TerminalReporter(Reporter):
    """Shows progress bars for the stage and the sweep, or periodic plain lines if stderr is not a terminal."""

    def __init__(self) -> None:
        # A notebook gets plain lines. Its kernel sets FORCE_COLOR, but it cannot redraw a bar.
        self.console = Console(
            stderr=True, force_jupyter=False, force_interactive=None if sys.stderr.isatty() else False
        )
        self.bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=self.console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not self.console.is_interactive,
        )
        self.stage_bar = self.bars.add_task("Planning", total=None, detail="")
        self.sweep_bar = self.bars.add_task("All jobs", visible=False, detail="")
        self.stage, self.stage_eta = "", _EtaEstimator(0)
        self.job_index, self.job_count, self.sweep_eta = 0, 0, _EtaEstimator(0)
        self.last_message_time = time.monotonic()

    def __enter__(self) -> Self:
        self.bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self.bars.disable:
            self.bars.stop()

    def __reduce__(self) -> tuple[Any, ...]:
        # Rich's objects cannot be pickled, so each worker of a process pool creates a new reporter.
        return type(self), ()

    def begin_job(self, job_index: int, job_count: int) -> None:
        if not self.job_count or job_index <= self.job_index:  # each batch of a search counts from 0
            self.sweep_eta = _EtaEstimator(job_index)
        self.job_index, self.job_count = job_index, job_count
        self.bars.update(self.sweep_bar, completed=job_index, total=job_count, visible=job_count > 1)
        self.report_progress("Starting", 0, 1)

    def report_progress(self, stage: str, completed: int, total: int, detail: str = "") -> None:
        if stage != self.stage:
            self.stage, self.stage_eta = stage, _EtaEstimator(completed)
        detail = ", ".join(filter(None, [detail, self.stage_eta.format_remaining_time(completed, total)]))
        self.bars.update(self.stage_bar, description=stage, completed=completed, total=total, detail=detail)
        if stage == TRAINING_STAGE and self.job_count > 1:
            completed_jobs = self.job_index + completed / total
            remaining_time = self.sweep_eta.format_remaining_time(completed_jobs, self.job_count)
            self.bars.update(self.sweep_bar, completed=completed_jobs, detail=remaining_time)
            detail += f"; all jobs: {remaining_time}"
        if self.bars.disable and time.monotonic() - self.last_message_time > LOG_INTERVAL_SECONDS:
            self.report_message(f"{stage} {completed / total:.0%}: {detail}")

    def report_message(self, message: str) -> None:
        self.last_message_time = time.monotonic()
        self.console.print(Text(message), soft_wrap=True)
