"""Assemble the statements, tables and plots of a study into the chapters of a `Report`."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from skyablate.analysis.diagnostics import StudyDiagnostics, truncate_summary
from skyablate.analysis.summary_types import PRIMARY_METRIC, RowSummary, StudySummary
from skyablate.report import overview
from skyablate.report.document import Chapter, Plot, Report, Statement, Table
from skyablate.report.plots.renderer import PlotRenderer
from skyablate.report.plots.style import use_report_style
from skyablate.report.tables import factorial, paper, results
from skyablate.report.tables.diagnostics import build_bootstrap_table, build_confusion_table, build_error_table

FEATURED_IMAGE_COUNT = 3  # every other row has one image, which keeps the HTML file small enough to email


def compose_report(summary: StudySummary, diagnostics: StudyDiagnostics, output_directory: Path) -> Report:
    """Return the report of a study, and save its plots under `output_directory`."""
    plotted_summary, omission_note = truncate_summary(summary)
    renderer = PlotRenderer(output_directory, plotted_summary, diagnostics)
    with use_report_style():
        lead_plot = next(renderer.render_differences(), None)
        chapters = tuple(
            chapter
            for chapter in _iter_chapters(summary, diagnostics, renderer)
            if chapter.statements or chapter.tables or chapter.plots or chapter.subchapters
        )
    return Report(
        key=summary.key,
        title=overview.get_title(summary),
        demo_notice=overview.format_study_demo_notice(summary),
        conditions=overview.format_conditions(summary),
        answer=overview.format_conclusion(summary),
        highlights=(
            *overview.iter_highlights(summary),
            *[Statement(omission_note, "quiet")] * bool(omission_note),
            *(Statement(f"Not drawn: {error}", "quiet") for error in diagnostics.image_errors),
        ),
        lead_plot=lead_plot,
        chapters=chapters,
    )


def _make_chapter(
    title: str, statements: Iterable[Statement] = (), tables: Iterable[Table] = (), plots: Iterable[Plot] = ()
) -> Chapter:
    return Chapter(title, tuple(statements), tuple(table for table in tables if table.columns[1:]), tuple(plots))


def _iter_chapters(summary: StudySummary, diagnostics: StudyDiagnostics, renderer: PlotRenderer) -> Iterator[Chapter]:
    tables = [*results.build_main_tables(summary), results.build_missing_runs_table(summary)]
    yield _make_chapter("Results", tables=tables, plots=renderer.render_resolution())
    if not any(row.seed_count for row in summary.rows):
        return
    if summary.factorial:
        yield _make_chapter("Factors", tables=factorial.build_factorial_tables(summary.factorial))

    tables = [results.build_seed_count_table(summary.power_analysis)] if summary.power_analysis else []
    method = " ".join(sentence for sentence in summary.method if sentence not in overview.format_conclusion(summary))
    yield _make_chapter("Uncertainty from seeds", [Statement(method)] if method else [], tables)
    tables = [build_bootstrap_table(diagnostics)]
    yield _make_chapter("Uncertainty from images", tables=tables, plots=renderer.render_bootstrap())

    tables = [*paper.build_published_tables(summary), paper.build_claims_table(summary)]
    yield _make_chapter("The paper" if summary.study.paper else "Claims", paper.iter_protocol_notes(summary), tables)
    yield _make_chapter("Cost", tables=[results.build_cost_table(summary)], plots=renderer.render_costs())

    tables = [] if summary.study.per_class else [results.build_class_table(summary)]
    plots = [*renderer.render_class_panels(), *renderer.render_label_distribution()]
    yield _make_chapter("Classes and sizes", tables=[*tables, results.build_size_table(summary)], plots=plots)

    featured_name = _find_most_different_row(summary, diagnostics)
    tables = [results.build_operating_point_table(summary), build_error_table(diagnostics)]
    plots = [*renderer.render_errors(), *renderer.render_confusion_matrices(summary.baseline.name, featured_name)]
    yield _make_chapter("Errors", _iter_diagnostics_warnings(summary, diagnostics), tables, plots)
    yield _make_chapter("Named images", plots=renderer.render_named_images())
    if plots := list(renderer.render_disagreements(featured_name, FEATURED_IMAGE_COUNT)):
        text = f"“{featured_name}” differs most from the baseline. These are the images on which the two disagree most."
        yield _make_chapter("Side by side", [Statement(text)], plots=plots)
    yield _make_chapter("Training", plots=renderer.render_training_curves())
    subchapters = (_make_row_chapter(row, diagnostics, renderer, featured_name) for row in summary.rows)
    yield Chapter("Row by row", subchapters=tuple(subchapters))


def _find_most_different_row(summary: StudySummary, diagnostics: StudyDiagnostics) -> str:
    """Return the name of the diagnosed row with the largest absolute mAP50 difference from the baseline, or ""."""
    rows = [row for row in summary.rows if row.name in diagnostics.rows and PRIMARY_METRIC in row.differences]
    distances = {row.name: abs(row.differences[PRIMARY_METRIC].estimate) for row in rows if not row.is_baseline}
    return max(distances, key=distances.__getitem__, default="")


def _iter_diagnostics_warnings(summary: StudySummary, diagnostics: StudyDiagnostics) -> Iterator[Statement]:
    for reason in diagnostics.reasons:
        if names := [
            f"“{row.name}”" for row in summary.rows if row.seed_count and diagnostics.absent.get(row.name) == reason
        ]:
            subject = "any row" if len(names) == len(summary.rows) else ", ".join(names)
            yield Statement(f"No bootstrap, kinds of error or images for {subject}. {reason}", "warning")


def _make_row_chapter(
    row: RowSummary, diagnostics: StudyDiagnostics, renderer: PlotRenderer, featured_name: str
) -> Chapter:
    runs = ", ".join(f"{run.id} (seed {seed})" for seed, run in row.runs.items())
    statements = [Statement(row.note)] if row.note else []
    source = f"Overrides: {' '.join(row.overrides) or 'none'}"
    if row.external:
        source = f"Detections from another tool: {', '.join(row.external.files) or 'none'}"
    statements.append(Statement(f"{source}. Runs: {runs or 'none'}.", "quiet"))
    tables = [build_confusion_table(diagnostics.rows[row.name])] if row.name in diagnostics.rows else []
    previews = renderer.render_disagreements(row.name, int(row.name != featured_name), is_preview=True)
    return _make_chapter(row.name, statements, tables, [*renderer.render_row_curves(row.name), *previews])
