"""`skyablate report`."""

import shlex
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from skyablate.cli.arguments import Store, StudyNames
from skyablate.cli.terminal import TerminalReporter, print_renderable
from skyablate.errors import SkyablateError

if TYPE_CHECKING:
    from skyablate.studies.manifest import Manifest, SearchRecord


class ReportedSplit(StrEnum):
    TRAIN = "train"
    VAL = "val"
    TEST = "test"
    CHALLENGE = "challenge"


def report_studies(
    names: StudyNames = None,
    store: Store = Path("runs"),
    split: Annotated[
        ReportedSplit | None,
        typer.Option(help="Score the stored weights on this split, at the thresholds chosen on val. Trains nothing."),
    ] = None,
    image: Annotated[
        list[str] | None,
        typer.Option(help="Draw every row's detections on this image of the scored split: a name or path. Repeatable."),
    ] = None,
) -> None:
    """Print the results of studies and sweeps, and write HTML, Markdown, CSV and LaTeX reports to the store."""
    from skyablate.studies.manifest import (
        DEFAULT_MANIFEST_COUNT,
        MANIFEST_DIRECTORY,
        find_searches,
        list_records,
        read_search,
    )

    if "code=current" in (names := names or []):
        raise SkyablateError(
            "code=current does not apply to `report`, whose scores are of the code that trained each run. Use "
            "code=stored, or `skyablate eval RUN code=current`."
        )
    use_stored_code = "code=stored" in names
    store, names = store.expanduser(), [name for name in names if name not in ("code=stored", "code=checked")]
    searches = find_searches(store)
    if not names or "all" in names:
        search_names = list(searches) if names else list(searches)[-DEFAULT_MANIFEST_COUNT:]
    else:
        search_names = [name for name in names if name in searches]
    if split and set(names) & set(searches):
        raise SkyablateError(
            f"--split does not apply to a search, whose trials are compared on val. To score its best trial: "
            f"skyablate eval RUN split={split}"
        )
    for name in [] if split else search_names:
        print_search(read_search(searches[name]))
        print()
    study_names = [name for name in names if name not in searches]
    needs_studies = (
        study_names if names and "all" not in names else not searches or list_records(store / MANIFEST_DIRECTORY)
    )
    if needs_studies or split or image:
        _print_study_reports(store, study_names, split and split.value, image or [], use_stored_code)


def print_search(record: "SearchRecord") -> None:
    """Print the trials of a search, and the command of the best one."""
    from skyablate.report.study_views import describe_best_trial, render_trials

    print_renderable(render_trials(record))
    print(describe_best_trial(record))  # not through Rich, which would wrap the command


def _print_study_reports(
    store: Path, names: Sequence[str], split: str | None, images: Sequence[str], use_stored_code: bool
) -> None:
    from skyablate.report.builder import get_report_directory
    from skyablate.report.requested_images import store_requested_images
    from skyablate.report.writers.terminal import render_report
    from skyablate.studies.manifest import manifests_in
    from skyablate.studies.measurements import Measurements, refresh_external_rows, select_split

    recorded_manifests = manifests_in(store, names)
    manifests = select_split(store, recorded_manifests, split) if split else recorded_manifests
    store_requested_images(store, manifests, images)
    with TerminalReporter() as reporter:
        failures = refresh_external_rows(store, manifests, reporter)
        failures += Measurements(store, manifests, use_stored_code=use_stored_code).run_pending(reporter).values()
    output_paths = _write_reports(store, manifests)
    for manifest in manifests:
        if record := get_report_directory(store, manifest).read_record():
            print_renderable(render_report(record.report, all_chapters=len(manifests) == 1))
            print()
    print(output_paths)
    if not names and (omitted_count := len(manifests_in(store, ["all"])) - len(recorded_manifests)):
        print(f"{omitted_count} older studies and sweeps are omitted. Pass their names, or `all`.")
    if failures:
        raise typer.Exit(1)


def print_comparisons(store: Path, manifests: Sequence["Manifest"], *, with_reports: bool) -> None:
    """Print the final table of each study or sweep, then write its report if `with_reports`."""
    from skyablate.report.study_views import render_comparison

    for manifest in manifests:
        print()
        print_renderable(render_comparison(store, manifest))
    print(flush=True)
    if with_reports:
        print(_write_reports(store, manifests))
    else:
        names = [manifest.study.name for manifest in manifests]
        if len(splits := {manifest.split for manifest in manifests}) == 1 and (split := splits.pop()):
            names += ["--split", split]
        print(f"For the full report: {shlex.join(['skyablate', 'report', *names, '--store', str(store)])}")


def _write_reports(store: Path, manifests: Sequence["Manifest"]) -> str:
    """Build the reports of `manifests`, and return the text that lists their paths."""
    from skyablate.report.builder import build_reports, get_report_directory
    from skyablate.report.requested_images import add_requested_images

    manifests = [add_requested_images(store, manifest) for manifest in manifests]
    with TerminalReporter() as reporter:
        index_path = build_reports(store, manifests, reporter)
    lines = [f"Report: {get_report_directory(store, manifest).html_path}" for manifest in manifests]
    if len(manifests) > 1:
        return "\n".join([*lines, f"All reports: {index_path}"])
    return "\n".join([*lines, f"LaTeX:  {get_report_directory(store, manifests[0]).path / 'table.tex'}"])
