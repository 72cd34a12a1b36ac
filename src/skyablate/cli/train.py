"""`skyablate train` and `skyablate study`. Heavy imports are inside the commands, so that `--help` starts quickly."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from skyablate.cli.arguments import ConfigDirs, DryRun, Overrides, WithReport
from skyablate.cli.report import print_comparisons, print_search
from skyablate.cli.terminal import TerminalReporter, print_renderable
from skyablate.errors import SkyablateError

if TYPE_CHECKING:
    from skyablate.studies.planner import Plan
    from skyablate.studies.runner import Runner


class ConfigSelection(StrEnum):
    JOB = "job"


def train_models(
    overrides: Overrides = None,
    multirun: Annotated[bool, typer.Option("--multirun", "-m", help="Sweep lists such as neck=aff,bifpn.")] = False,
    config_dirs: ConfigDirs = None,
    dry_run: DryRun = False,
    report: WithReport = False,
    cfg: Annotated[
        ConfigSelection | None, typer.Option("--cfg", "-c", help="Print the composed settings without training.")
    ] = None,
    resolve: Annotated[bool, typer.Option("--resolve", help="As in Hydra; --cfg always resolves.")] = False,
) -> None:
    """Train and score one model, or a sweep. Finished runs are skipped and unfinished ones resumed."""
    from skyablate.config.overrides import is_search, normalize_override

    overrides, config_dirs = overrides or [], config_dirs or []
    if multirun and is_search(overrides):
        if cfg or report:
            raise SkyablateError("--cfg and --report do not apply to a search, which ends by printing its trials.")
        _run_search(overrides, config_dirs, dry_run)
        return
    if cfg:
        from skyablate.config.composer import Composer
        from skyablate.studies.initial_weights import compose_with_weights
        from skyablate.studies.sweep import expand_sweep

        composer = Composer(config_dirs)
        jobs = expand_sweep(composer, [normalize_override(override, allow_sweep=multirun) for override in overrides])
        print("---\n".join(compose_with_weights(composer, job).to_yaml() for job in jobs), end="")
        return
    _run_plans(lambda runner: runner.plan_sweep(multirun=multirun), overrides, config_dirs, dry_run, report)


def run_studies(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME|FILE|KEY=VALUE",
            help="Built-in studies, study files or `all`; then settings for every row, such as seeds=5.",
        ),
    ],
    config_dirs: ConfigDirs = None,
    dry_run: DryRun = False,
    report: WithReport = False,
) -> None:
    """Run every row of one or more studies, and print their tables."""
    from skyablate.studies.study import list_builtin_studies, load_studies

    names = [text for text in arguments if Path(text).is_file() or not ("=" in text or text.startswith("~"))]
    if not names:
        raise SkyablateError(f"specify a study file, or one of: {', '.join(list_builtin_studies())}, all.")
    studies = load_studies(names)
    overrides = [argument for argument in arguments if argument not in names]
    _run_plans(lambda runner: runner.plan_studies(studies), overrides, config_dirs or [], dry_run, report)


def _run_plans(
    make_plans: Callable[["Runner"], list["Plan"]],
    overrides: Sequence[str],
    config_dirs: Sequence[Path],
    dry_run: bool,
    report: bool = False,
) -> None:
    from skyablate.report.formatting import format_demo_notice
    from skyablate.report.study_views import render_plans
    from skyablate.studies.runner import Runner

    with TerminalReporter() as reporter:
        runner = Runner(overrides, config_dirs, reporter, format_demo_notice)
        plans = make_plans(runner)
        if dry_run:
            estimates = runner.estimate_plans(plans)
            reporter.close()
            print_renderable(render_plans(plans, estimates))
            return
        outcome = runner.run_plans(plans)
    if outcome.manifests:
        print_comparisons(outcome.store, outcome.manifests, with_reports=report)
    if outcome.has_failures:
        raise typer.Exit(1)


def _run_search(overrides: Sequence[str], config_dirs: Sequence[Path], dry_run: bool) -> None:
    from skyablate.report.formatting import format_demo_notice
    from skyablate.studies.runner import Runner
    from skyablate.studies.search import Search, parse_search

    config = parse_search(overrides, config_dirs)
    overrides = config.fixed_overrides
    if dry_run:
        _run_plans(lambda runner: Search(config, runner).plan_first_batch(), overrides, config_dirs, dry_run)
        return
    with TerminalReporter() as reporter:
        record = Search(config, Runner(overrides, config_dirs, reporter, format_demo_notice)).run_trials()
    print()
    print_search(record)
    if record.best_index is None:
        raise typer.Exit(1)
