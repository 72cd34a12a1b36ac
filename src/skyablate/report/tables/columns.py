"""Cells, columns and footnotes that several tables use."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from skyablate.analysis.summary_types import (
    ACCURACY_METRICS,
    DETERMINISTIC_METRICS,
    TIMING_METRICS,
    MetricSample,
    RowSummary,
    StudySummary,
)
from skyablate.report.document import Cell, Column, make_column
from skyablate.report.formatting import LOWER_IS_BETTER, METRIC_FORMATS, format_count, format_percent

FULL_TINT_DIFFERENCE = 0.15
MAX_CLASS_COLUMNS = 100  # a wider table is unreadable, and takes minutes to render at 1,000 classes


def make_name_column(rows: Iterable[RowSummary]) -> Column:
    return make_column("Row", (row.name for row in rows), "prose")


def make_score_cell(row: RowSummary, sample: MetricSample | None) -> Cell:
    """Return mean ± SD in %; without `sample`, "n/a" if `row` has a finished run and "-" otherwise."""
    if sample is None:
        return Cell("n/a" if row.seed_count else "-", tone="quiet")
    return Cell(format_percent(sample.mean), "" if sample.sd is None else f"± {format_percent(sample.sd)}")


def make_metric_cell(row: RowSummary, metric: str) -> Cell:
    """Return the mean of `metric`. A timing also has its SD over the rounds, and is empty if there is none."""
    sample = row.metrics.get(metric)
    if sample is None and metric in TIMING_METRICS:
        return Cell()
    if sample is None or metric in ACCURACY_METRICS:
        return make_score_cell(row, sample)
    if row.is_external and metric in DETERMINISTIC_METRICS:
        return Cell(METRIC_FORMATS[metric].format_value(sample.mean), "(given)")
    deviation = f"± {sample.sd:.{0 if sample.mean >= 100 else 1}f}" if sample.sd and metric in TIMING_METRICS else ""
    return Cell(METRIC_FORMATS[metric].format_value(sample.mean), deviation)


def make_metric_column(summary: StudySummary, metric: str, *, keep_with_previous: bool = False) -> Column:
    cells = (make_metric_cell(row, metric) for row in summary.rows)
    column = make_column(METRIC_FORMATS[metric].heading, cells, keep_with_previous=keep_with_previous)
    if metric == "confidence":
        return column
    samples = [row.metrics.get(metric) for row in summary.rows]
    return mark_best(summary, column, samples, is_lowest=metric in LOWER_IS_BETTER)


def mark_best(
    summary: StudySummary, column: Column, samples: Sequence[MetricSample | None], *, is_lowest: bool = False
) -> Column:
    """Mark the cell with the best of `samples`, and those that print the same.

    Nothing is marked if all cells print the same, or if the rows were scored on different data.
    """
    texts_by_mean = {sample.mean: cell.text for cell, sample in zip(column.cells, samples, strict=True) if sample}
    if len(set(texts_by_mean.values())) < 2 or any(row.has_different_data for row in summary.rows):
        return column
    best_text = texts_by_mean[min(texts_by_mean) if is_lowest else max(texts_by_mean)]
    return replace(column, cells=tuple(replace(cell, is_best=cell.text == best_text) for cell in column.cells))


def make_tinted_column(
    summary: StudySummary, heading: str, key: str, get_samples: Callable[[RowSummary], dict[str, MetricSample]]
) -> Column:
    """Return the score `get_samples(row)[key]` of each row, tinted by its difference from the baseline."""
    baseline_sample = get_samples(summary.baseline).get(key)
    cells = []
    for row in summary.rows:
        sample = get_samples(row).get(key)
        difference = (
            sample.mean - baseline_sample.mean if sample and baseline_sample and not row.has_different_data else 0
        )
        cells.append(replace(make_score_cell(row, sample), tint=max(-1, min(1, difference / FULL_TINT_DIFFERENCE))))
    return mark_best(summary, make_column(heading, cells), [get_samples(row).get(key) for row in summary.rows])


def select_classes(classes: Sequence[str]) -> tuple[Sequence[str], str]:
    """Return the classes that get a column, and a note if any is omitted."""
    note = f"These are the first {MAX_CLASS_COLUMNS} of {len(classes):,} classes; table.csv has all of them."
    return classes[:MAX_CLASS_COLUMNS], note if len(classes) > MAX_CLASS_COLUMNS else ""


def iter_device_notes(summary: StudySummary, subject: str) -> Iterator[str]:
    """Yield the footnote on how and on which device `subject` was timed, or on why the table lacks it."""
    if round_counts := [row.metrics["fps"].seed_count for row in summary.rows if "fps" in row.metrics]:
        nms_ious = summary.conditions.nms_iou
        nms = "with NMS" if None not in nms_ious else "with NMS if the row has it," if any(nms_ious) else "without NMS,"
        yield (
            f"{subject}: batch 1, float32, {nms} from confidence 0.25, on {summary.conditions.devices[0]}; "
            f"mean ± SD over {format_count(min(round_counts), 'round')}, each of which timed every row."
        )
    elif any(row.seed_count and not row.is_external for row in summary.rows):
        yield f"{subject} is not shown, because the rows have not been timed together."
