"""Training from Python: `skyablate.train` and `skyablate.run_study`."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from rich.console import Console

from skyablate.analysis.summary import summarise
from skyablate.analysis.summary_types import ALL_METRICS, Verdict
from skyablate.cli.terminal import NON_TERMINAL_WIDTH, TerminalReporter
from skyablate.errors import SkyablateError
from skyablate.report.formatting import format_demo_notice
from skyablate.report.study_views import render_comparison
from skyablate.runs.run_directory import RunDirectory
from skyablate.studies.rescoring import read_rescored
from skyablate.studies.runner import Runner, SweepOutcome, get_failure
from skyablate.studies.study import Study, load_studies
from skyablate.utils.forkserver import preserve_start_method
from skyablate.utils.processes import disable_telemetry

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class RunResult:
    """One run. It is path-like, so `skyablate.load(run)` opens its model."""

    id: str
    directory: Path
    seed: int
    scores: dict[str, float]  # `map50`, `parameters`, ...; empty for a failed or debugging run
    failure: str | None  # the error message, if the run did not complete
    result: dict[str, Any] = field(repr=False)  # all of `result.json`, with the scores of the requested split

    def __fspath__(self) -> str:
        return str(self.directory)


@dataclass(frozen=True)
class RowResult:
    """One row of a study."""

    name: str
    runs: list[RunResult]  # one per seed, failed ones included
    scores: dict[str, float]  # means over the finished runs; empty if there is none
    verdict: Verdict | None  # on mAP50, against the baseline; None if it was not tested
    is_external: bool = False  # whether its runs are another tool's detections, which have no model to load


@dataclass(frozen=True, repr=False)
class StudyResult:
    """A study's rows by name. It prints as the study's table, also in a notebook."""

    name: str
    rows: dict[str, RowResult]
    _text: str
    _html: str

    @property
    def failed_runs(self) -> list[RunResult]:
        return list({run.id: run for row in self.rows.values() for run in row.runs if run.failure}.values())

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return self._html


def train(*overrides: str, config_dirs: Sequence[PathLike] = ()) -> RunResult:
    """Train and score one model, as `skyablate train` does: a finished run is reused, and an unfinished one resumed.

    `overrides` are strings such as "neck=bifpn". Raises `SkyablateError` if they are invalid or the run fails.
    With "split=test", the run is that of val, and the scores are on test.
    """
    with _open_runner(overrides, config_dirs) as runner:
        (plan,) = runner.plan_sweep(multirun=False)
        outcome = runner.run_plans([plan])
    (job,) = outcome.jobs
    if failure := get_failure(job):
        raise SkyablateError(f"run {job.run.id} failed: {failure} The log is {job.run.log}")
    if failure := outcome.scoring_failures.get(job.run.id):
        raise SkyablateError(failure)
    return _read_run(job.run, job.settings.seed, None, plan.split)


def run_study(
    study: PathLike | Mapping[str, Any], *overrides: str, config_dirs: Sequence[PathLike] = ()
) -> StudyResult:
    """Run every row of `study`, as `skyablate study` does. Failed runs do not raise: see `StudyResult.failed_runs`.

    `study` is a built-in study's name, a study file, or a mapping with a study file's keys. `overrides` apply to every
    row, and "seeds=5" among them sets the number of seeds. "split=test" scores the runs of val on test.
    """
    if isinstance(study, Mapping):
        studies = [Study.from_dict({"name": "study", **study}, source="study: ")]
    elif len(studies := load_studies([os.fspath(study)])) > 1:
        raise SkyablateError(f"run_study takes one study, and '{study}' names {len(studies)}. Call it for each.")
    with _open_runner(overrides, config_dirs) as runner:
        (plan,) = runner.plan_studies(studies)
        outcome = runner.run_plans([plan])
    if outcome.manifests:
        return _read_study(outcome)
    rows = {
        name: RowResult(name, [_read_run(job.run, job.settings.seed, get_failure(job)) for job in jobs], {}, None)
        for name, jobs in plan.jobs_by_row.items()
    }
    failure_count = sum(bool(get_failure(job)) for job in outcome.jobs)
    summary = f"{len(outcome.jobs)} debugging runs, of which {failure_count} failed. No result was stored."
    return StudyResult(plan.study.name, rows, summary, summary)


@contextmanager
def _open_runner(overrides: Sequence[str], config_dirs: Sequence[PathLike]) -> Iterator[Runner]:
    for override in overrides:
        if not isinstance(override, str):
            raise SkyablateError(f"each override must be a string such as 'epochs=5', not {override!r}.")
    directories = [config_dirs] if isinstance(config_dirs, str | os.PathLike) else config_dirs
    disable_telemetry()
    # The caller may be a Hydra application, and Hydra cannot be initialized twice.
    previous_hydra, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        with preserve_start_method(), TerminalReporter() as reporter:
            yield Runner(overrides, [Path(directory) for directory in directories], reporter, format_demo_notice)
    finally:
        GlobalHydra.instance().hydra = previous_hydra


def _read_run(run: RunDirectory, seed: int, failure: str | None, split: str | None = None) -> RunResult:
    result = run.read_result() if run.is_finished and not failure else {}
    if result and split:
        rescored = read_rescored(run.path.parent, run.id, split)
        result = rescored.result if rescored else {}
    scores = {name: result[name] for name in ALL_METRICS if result.get(name) is not None}
    return RunResult(run.id, run.path, seed, scores, failure, result)


def _read_study(outcome: SweepOutcome) -> StudyResult:
    (manifest,) = outcome.manifests
    rows = {}
    for row in summarise(outcome.store, manifest, manifest.split).rows:
        failures = {absence.seed: absence.cause or f"The run is {absence.state}." for absence in row.absent}
        runs = [
            _read_run(
                RunDirectory(outcome.store / run_id),
                seed,
                outcome.scoring_failures.get(run_id) or failures.get(seed),
                manifest.split,
            )
            for seed, run_id in manifest.rows[row.name].runs.items()
        ]
        scores = {name: sample.mean for name, sample in row.metrics.items()}
        rows[row.name] = RowResult(row.name, runs, scores, row.verdict, row.is_external)
    console = Console(file=io.StringIO(), width=NON_TERMINAL_WIDTH, record=True, force_jupyter=False)
    console.print(render_comparison(outcome.store, manifest))
    text = console.export_text(clear=False).rstrip()
    html = console.export_html(inline_styles=True, code_format='<pre style="white-space: pre">{code}</pre>')
    return StudyResult(manifest.study.name, rows, text, html)
