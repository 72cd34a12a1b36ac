"""Tables that compare a study with its paper: the published values and the claims."""

from collections.abc import Iterator, Sequence

from skyablate.analysis.claims import DEMO_CLAIMS_NOTE, count_claim_tests
from skyablate.analysis.summary_types import (
    ACCURACY_METRICS,
    MATCHED_MISS_RATE,
    TIMING_METRICS,
    ClaimResult,
    RowSummary,
    StudySummary,
)
from skyablate.report.document import Cell, Column, Statement, Table, Tone, make_column, make_table
from skyablate.report.formatting import METRIC_FORMATS, format_count, join_alternatives
from skyablate.report.overview import format_budget
from skyablate.report.tables.columns import iter_device_notes, make_metric_cell, make_score_cell, select_classes

OUTCOME_TONES: dict[str, Tone] = {
    "confirmed": "good",
    "contradicted": "bad",
    "undecided": "quiet",
}  # an observation has none
UNPUBLISHED_NOTE = "A figure that the paper does not state is empty."


def iter_protocol_notes(summary: StudySummary) -> Iterator[Statement]:
    """Yield whether the runs follow the paper's protocol, and the study file's note on the paper."""
    if summary.comparable:
        yield Statement("Comparable: these runs follow the paper's protocol, as far as it states one.", "good")
    elif summary.study.paper:
        deviations = "; ".join(summary.departures) or "not known to follow it"
        yield Statement(f"Not comparable. These runs depart from the paper's protocol: {deviations}.", "warning")
    if summary.study.paper and summary.study.paper.note:
        yield Statement(summary.study.paper.note)


def build_published_tables(summary: StudySummary) -> Iterator[Table]:
    """Yield a table by metric and one by class. Each study row has two table rows: measured, then published."""
    rows = [row for row in summary.rows if row.stated]
    metrics = [metric for metric in METRIC_FORMATS if any(metric in row.stated for row in rows)]
    columns = _make_source_columns(summary, rows)
    for metric in metrics:
        cells = (
            cell for row in rows for cell in (make_metric_cell(row, metric), _make_published_cell(summary, row, metric))
        )
        columns.append(make_column(METRIC_FORMATS[metric].heading, cells))
    notes = [UNPUBLISHED_NOTE, *(iter_device_notes(summary, "Our FPS") if "fps" in metrics else ())]
    yield make_table("paper", "The paper's figures beside ours", columns, notes)

    rows = [row for row in summary.rows if row.stated_ap50]
    columns = _make_source_columns(summary, rows)
    classes, omission_note = select_classes(
        list(dict.fromkeys([*summary.classes, *(name for row in rows for name in row.stated_ap50)]))
    )
    for name in classes:
        class_cells = []
        for row in rows:
            published = _format_published_score(row.stated_ap50[name]) if name in row.stated_ap50 else ""
            class_cells += [make_score_cell(row, row.ap50_by_class.get(name)), Cell(published)]
        columns.append(make_column(name, class_cells))
    yield make_table(
        "paper_classes", "The paper's AP50 by class beside ours", columns, [UNPUBLISHED_NOTE, omission_note]
    )


def build_claims_table(summary: StudySummary) -> Table:
    results = summary.claims
    outcomes = (Cell(result.outcome, tone=OUTCOME_TONES.get(result.outcome, "")) for result in results)
    columns = [
        make_column("Claim", (result.claim.text for result in results), "prose"),
        make_column("Outcome", outcomes, "word"),
        make_column("Measured", map(_format_claim_differences, results), "prose"),
    ]
    subjects_by_note: dict[str, dict[str, None]] = {}
    for result in results:
        for metric_result in result.metrics:
            if metric_result.note:
                subject = f"“{result.claim.row}”, {METRIC_FORMATS[metric_result.metric].heading}"
                subjects_by_note.setdefault(metric_result.note, {})[subject] = None
    metric_count = sum(len(result.metrics) for result in results)
    notes = [
        "A claim requires all its measures to move as claimed, and fails if any moves the other way. "
        f"The 95% intervals are corrected for {format_count(count_claim_tests(summary.study), 'test')}."
    ]
    if any(metric.metric == MATCHED_MISS_RATE for result in results for metric in result.metrics):
        rates = join_alternatives(f"{rate:.0%}" for rate in summary.conditions.common_false_rate)
        notes.append(
            "False and miss rates, precision and recall are judged by Matched Miss, the miss rate at a common "
            f"false-detection rate of {rates}."
        )
    if any(result.is_observation for result in results):
        notes.append(f"The observations hold at {format_budget(summary)}, and do not decide the paper's claims.")
    for note, subjects in subjects_by_note.items():
        notes.append(note if 2 * len(subjects) > metric_count else f"{'; '.join(subjects)}: {note}")
    qualifications = dict.fromkeys(result.qualification or "" for result in results)
    return make_table("claims", "Claims", columns, [*([DEMO_CLAIMS_NOTE] if summary.demo else notes), *qualifications])


def build_claim_records(summary: StudySummary) -> list[dict[str, str | float | None]]:
    """Return one record per claim and judged metric, for the formats that hold numbers instead of text."""
    records: list[dict[str, str | float | None]] = []
    for result in summary.claims:
        for metric in result.metrics:
            difference = metric.difference
            low, high = difference.interval if difference and difference.interval else (None, None)
            records.append(
                {
                    "claim": result.claim.text,
                    "row": result.claim.row,
                    "against": result.claim.against,
                    "outcome": result.outcome,
                    "budget": format_budget(summary),
                    "deviations": "; ".join(summary.departures),
                    "measure": metric.metric,
                    "direction": metric.direction,
                    "measure_outcome": metric.outcome,
                    "difference": difference.estimate if difference else None,
                    "low": low,
                    "high": high,
                    "note": metric.note or "",
                }
            )
    return records


def _make_source_columns(summary: StudySummary, rows: Sequence[RowSummary]) -> list[Column]:
    sources = [Cell("ours"), Cell("paper", "" if summary.comparable else "(not comparable)")]
    names = (text for row in rows for text in (row.name, ""))
    return [make_column("Row", names, "prose"), make_column("Source", sources * len(rows), "word")]


def _make_published_cell(summary: StudySummary, row: RowSummary, metric: str) -> Cell:
    if metric not in row.stated:
        return Cell()
    remarks = {
        "(derived)": metric in row.derived,
        "(its device)": metric in TIMING_METRICS,
        "(other definition)": summary.comparable and not summary.is_comparable(metric),
    }
    format_value = _format_published_score if metric in ACCURACY_METRICS else METRIC_FORMATS[metric].format_value
    return Cell(format_value(row.stated[metric]), " ".join(remark for remark, applies in remarks.items() if applies))


def _format_published_score(fraction: float) -> str:
    """Format `fraction` in %, with a second decimal only if the paper gives one."""
    return f"{100 * fraction:.2f}".removesuffix("0")


def _format_claim_differences(result: ClaimResult) -> str:
    parts = []
    for metric_result in result.metrics:
        if difference := metric_result.difference:
            metric = METRIC_FORMATS[metric_result.metric]
            interval = f" {metric.format_interval(difference.interval)}" if difference.interval else ""
            outcome = f" ({metric_result.outcome})" if metric_result.outcome != result.outcome else ""
            parts.append(f"{metric.heading} {metric.format_signed(difference.estimate)}{interval}{outcome}")
    return "; ".join(parts) or "no result"
