"""Terminal output of studies, sweeps and searches: the dry-run plan, the final comparison and the trial table."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from skyablate.analysis.summary import summarise
from skyablate.report import overview
from skyablate.report.document import Cell, make_column, make_table
from skyablate.report.formatting import METRIC_FORMATS, format_count, format_demo_notice, select_gflops_metric
from skyablate.report.tables.results import INTERVAL_HEADING, VERDICT_HEADING, build_main_tables
from skyablate.report.writers.terminal import ResponsiveTable, render_heading
from skyablate.studies.manifest import Manifest, SearchRecord
from skyablate.studies.planner import Plan, collect_distinct_jobs, format_protocol_deviations

SELECTION_NOTE = (
    "The best trial was selected on val with one seed, so its score is optimistic and no difference is tested. "
    "To compare it with a baseline, run a study with new seeds, and then `skyablate report --split test`."
)


def render_plans(plans: Sequence[Plan], estimates: Mapping[str, Mapping[str, Any]]) -> RenderableType:
    """Render the output of `--dry-run`. `estimates` maps each unfinished run's id to its cost and `seconds`."""
    seconds = sum(estimate["seconds"] for estimate in estimates.values())
    duration = f"about {_format_duration(seconds)} of training on this machine, without loading and scoring"
    total = f"{len(estimates)} of {len(collect_distinct_jobs(plans))} runs are left: {duration}."
    tables = (_render_plan(plan, estimates) for plan in plans)
    return Group(*tables, Text(total if estimates else "All is done.", style="bold"))


def render_comparison(store: Path, manifest: Manifest) -> RenderableType:
    """Render the compact table that is printed at the end of a study or sweep, and its runs without a result."""
    summary = summarise(store, manifest.label_rows())
    missing_runs = [
        Text(f"{row.name}, seed {run.seed} ({run.run_id}): {run.state}. {run.cause or ''}".strip(), style="red")
        for row in summary.rows
        for run in row.absent
    ]
    return Group(
        *render_heading(overview.get_title(summary), overview.format_study_demo_notice(summary)),
        Text(),
        ResponsiveTable(build_main_tables(summary)[0].drop_columns(INTERVAL_HEADING, VERDICT_HEADING)),
        Text(overview.format_conditions(summary), style="dim"),
        Text(f"Runs are in {store}", style="dim"),
        Text(overview.format_conclusion(summary)),
        *([Text(overview.describe_claim_outcomes(summary))] if summary.claims and not summary.demo else []),
        *missing_runs,
    )


def render_trials(record: SearchRecord) -> RenderableType:
    """Render the score and overrides of each trial, without significance tests."""
    trials, metric_format, best_index = record.trials, METRIC_FORMATS[record.objective], record.best_index
    parameters = [dict(override.split("=", 1) for override in trial.overrides) for trial in trials]
    keys = dict.fromkeys(key for values in parameters for key in values)
    failed_cell = Cell("failed", tone="bad")
    scores = [failed_cell if trial.score is None else Cell(metric_format.format_value(trial.score)) for trial in trials]
    columns = [
        make_column("Trial", (f"{index}{' (best)' * (index == best_index)}" for index in range(len(trials))), "word"),
        make_column(metric_format.heading, scores),
        *(make_column(key, (_format_parameter(values.get(key, "-")) for values in parameters), "word") for key in keys),
        make_column("Run", (trial.run_id or "-" for trial in trials), "word"),
    ]
    title = f"{record.name}: {record.direction} val {record.objective}"
    return Group(
        *render_heading(title, record.notice),
        Text(),
        ResponsiveTable(make_table("trials", title, columns, [] if best_index is None else [SELECTION_NOTE])),
        *(Text(f"Trial {index}: {trial.failure}", style="red") for index, trial in enumerate(trials) if trial.failure),
    )


def describe_best_trial(record: SearchRecord) -> str:
    """Return a line that names the best trial, and one with the command that trains it."""
    if record.best_index is None:
        return "Every trial failed, so there is no best trial."
    trial = record.trials[record.best_index]
    command = shlex.join(["skyablate", "train", *record.arguments, *trial.overrides])
    return f"The best is trial {record.best_index}, run {trial.run_id}:\n{command}"


def _render_plan(plan: Plan, estimates: Mapping[str, Mapping[str, Any]]) -> RenderableType:
    table = Table("Row", box=box.SIMPLE_HEAD, pad_edge=False)
    gflops_metric = select_gflops_metric(job.settings.input_size for job in plan.jobs)
    for heading in ("Seeds done", "Input", "Params", METRIC_FORMATS[gflops_metric].heading, "Time left"):
        table.add_column(heading, justify="right", no_wrap=True)
    for row in plan.study.rows:
        if row.is_external:
            parameters = METRIC_FORMATS["parameters"].format_value(row.parameters) if row.parameters else "-"
            file_count = format_count(len(plan.external_rows[row.name]), "file")
            table.add_row(Text(row.label), file_count, "-", parameters, f"{row.gflops:.3g}" if row.gflops else "-", "-")
            continue
        jobs = plan.jobs_by_row[row.name]
        pending = [estimates[job.run.id] for job in jobs if job.run.id in estimates]
        cost = pending[0] if pending else jobs[0].run.read_result()
        table.add_row(
            Text(row.name),
            f"{len(jobs) - len(pending)}/{len(jobs)}",
            jobs[0].settings.input_size_label,
            METRIC_FORMATS["parameters"].format_value(cost["parameters"]),
            f"{cost[gflops_metric]:.3g}",
            _format_duration(sum(estimate["seconds"] for estimate in pending)) if pending else "-",
        )
    notice = format_demo_notice(plan.settings) or format_protocol_deviations(plan.departures)
    return Group(*render_heading(plan.study.title or plan.study.name, notice), table)


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds:.0f} s"


def _format_parameter(text: str) -> str:
    try:
        return f"{float(text):.4g}" if "." in text else text
    except ValueError:
        return text
