"""Tables computed from stored detections: the bootstrap, error counts and class confusion."""

import numpy as np

from skyablate.analysis.diagnostics import RowDiagnostics, StudyDiagnostics
from skyablate.metrics.box_table import Floats
from skyablate.report.document import Cell, Table, make_column, make_table
from skyablate.report.formatting import MAP50_FORMAT, format_count, format_percent, join_alternatives

UNMATCHED_LABEL, UNDETECTED_LABEL = "unmatched", "not found"
ERROR_NOTE = (
    "Counts over the split, at IoU 0.5 and each run's own confidence, averaged over seeds. Class, location, "
    "duplicate and background are false detections. The objects that were not hit are missed if no detection was "
    "aimed at them, and otherwise misclassified or mislocated."
)
CONFUSION_NOTE = (
    "In % of each true class. The last line shows how unmatched detections (duplicate, mislocated or on background) "
    "divide among the classes."
)


def build_bootstrap_table(diagnostics: StudyDiagnostics) -> Table:
    bootstraps = {name: row.bootstrap for name, row in diagnostics.rows.items() if row.bootstrap}
    score_cells, difference_cells = [], []
    for bootstrap in bootstraps.values():
        low, high = map(format_percent, bootstrap.map50.interval)
        score_cells.append(Cell(format_percent(bootstrap.map50.estimate), f"[{low}, {high}]"))
        if difference := bootstrap.difference:
            interval = MAP50_FORMAT.format_interval(difference.interval)
            difference_cells.append(Cell(MAP50_FORMAT.format_signed(difference.estimate), interval))
        else:
            difference_cells.append(Cell())
    columns = [make_column("Row", bootstraps, "prose"), make_column("mAP50", score_cells)]
    columns.append(make_column("Δ mAP50", difference_cells))
    units = join_alternatives(
        dict.fromkeys(format_count(result.group_count, result.unit) for result in bootstraps.values())
    )
    resamples = join_alternatives(dict.fromkeys(f"{result.resample_count:,}" for result in bootstraps.values()))
    note = (
        f"95% intervals from {resamples} resamples of the split's {units}. They show how much a figure owes to the "
        "choice of images. They know nothing of seeds, are not corrected for the number of rows, and give no verdict."
    )
    return make_table("bootstrap", "Bootstrap over the scored split", columns, [note])


def collect_error_counts(diagnostics: StudyDiagnostics) -> dict[str, list[float]]:
    """Return the mean count in each row, by the heading of the error type."""
    row_counts = [row.errors for row in diagnostics.rows.values()]
    return {
        "Hits": [counts.true_positives for counts in row_counts],
        "Class": [counts.wrong_class for counts in row_counts],
        "Location": [counts.location for counts in row_counts],
        "Duplicate": [counts.duplicate for counts in row_counts],
        "Background": [counts.background for counts in row_counts],
        "Missed": [counts.missed for counts in row_counts],
        "Misclassified": [counts.misclassified for counts in row_counts],
        "Mislocated": [counts.mislocated for counts in row_counts],
    }


def build_error_table(diagnostics: StudyDiagnostics) -> Table:
    columns = [make_column("Row", diagnostics.rows, "prose")]
    for heading, counts in collect_error_counts(diagnostics).items():
        columns.append(make_column(heading, (f"{count:,.0f}" for count in counts)))
    return make_table("errors", "Errors by kind", columns, [ERROR_NOTE])


def normalize_confusion(row: RowDiagnostics) -> Floats:
    """Return the (num_classes + 1, num_classes + 1) confusion matrix as fractions of each ground-truth class."""
    totals = row.confusion.sum(axis=1, keepdims=True)
    return np.divide(row.confusion, totals, out=np.zeros(row.confusion.shape), where=totals > 0)


def build_confusion_table(row: RowDiagnostics) -> Table:
    columns = [make_column("True class", [*row.classes, UNMATCHED_LABEL], "prose")]
    for heading, fractions in zip([*row.classes, UNDETECTED_LABEL], normalize_confusion(row).T.tolist(), strict=True):
        columns.append(make_column(heading, (Cell(f"{100 * fraction:.0f}", tint=fraction) for fraction in fractions)))
    return make_table("confusion", "What each class was taken for", columns, [CONFUSION_NOTE])
