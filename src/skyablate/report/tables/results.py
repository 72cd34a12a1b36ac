"""Tables of a study summary: accuracy, cost, missing runs and statistical power."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from skyablate.analysis.significance import ONE_PAIR_NOTE, ONE_VALUE_NOTE
from skyablate.analysis.summary_types import (
    POWER,
    PRIMARY_METRIC,
    PowerAnalysis,
    RowSummary,
    StudySummary,
)
from skyablate.report.document import TICK, Cell, Column, Table, make_column, make_table
from skyablate.report.formatting import (
    MAP50_FORMAT,
    METRIC_FORMATS,
    format_count,
    join_alternatives,
    select_gflops_metric,
)
from skyablate.report.overview import VERDICT_TONES, find_common_anchors, join_truncated
from skyablate.report.tables.columns import (
    iter_device_notes,
    make_metric_column,
    make_name_column,
    make_score_cell,
    make_tinted_column,
    mark_best,
    select_classes,
)
from skyablate.report.tables.components import make_tick_columns

INTERVAL_HEADING, VERDICT_HEADING = "95% interval", "Verdict"
TINT_LEGEND = "Blue is above the baseline and orange below it."
UNTESTED_NOTE = "Differences in this table are not tested."
SIZE_HEADINGS = {"map_small": "AP small", "map_medium": "AP medium", "map_large": "AP large"}
OFFICIAL_HEADINGS = {"official_map50": "Official AP50", "official_map50_95": "Official AP50:95"}
COMPARISON_COLUMNS = (PRIMARY_METRIC, "difference", "interval")
DEFAULT_COLUMNS = (
    *(*COMPARISON_COLUMNS, "map50_95", "false_detection_rate", "miss_rate", "official_map50"),
    *("parameters", "gflops", "fps"),
)
ONE_SEED_NOTES = (ONE_PAIR_NOTE, ONE_VALUE_NOTE)
THRESHOLD_COLUMNS = ("precision", "recall", "f1", "false_detection_rate", "miss_rate")


def build_main_tables(summary: StudySummary) -> list[Table]:
    """Return the accuracy and cost table, preceded by the class table if the study sets `per_class`.

    If the study's `columns` omit the intervals and verdicts, a table with those follows.
    """
    study = summary.study
    tables = [build_class_table(summary)] if study.per_class else []
    tables.append(_build_accuracy_table(summary))
    if study.columns and "interval" not in study.columns and not study.per_class and len(summary.rows) > 1:
        columns = _make_comparison_columns(summary)
        tables.append(make_table("differences", "Differences", columns, _iter_comparison_notes(summary)))
    return tables


def build_class_table(summary: StudySummary) -> Table:
    """Return AP50 by class. With `per_class` this is the main table, so it includes the baseline comparison."""
    if summary.study.per_class:
        columns = _make_comparison_columns(summary)
        notes = [*_iter_comparison_notes(summary), "Differences within a class are not tested."]
    else:
        columns, notes = [make_name_column(summary.rows)], [UNTESTED_NOTE]
    classes, omission_note = select_classes(summary.classes)
    columns += [make_tinted_column(summary, name, name, lambda row: row.ap50_by_class) for name in classes]
    return make_table("classes", "AP50 by class", columns, [*notes, omission_note], TINT_LEGEND)


def build_size_table(summary: StudySummary) -> Table:
    columns = [make_name_column(summary.rows)]
    for metric in ("map_small", "map_medium", "map_large"):
        columns.append(make_tinted_column(summary, METRIC_FORMATS[metric].heading, metric, lambda row: row.metrics))
    note = "Small is up to 32² and medium up to 96² original pixels; n/a means that there is no such object."
    return make_table("sizes", "mAP50:95 by object size", columns, [note, UNTESTED_NOTE], TINT_LEGEND)


def build_operating_point_table(summary: StudySummary) -> Table:
    metrics = ("precision", "recall", "f1", "confidence", "miss_rate_at_common_false_rate")
    rates = join_alternatives(f"{rate:.0%}" for rate in summary.conditions.common_false_rate)
    notes = [_format_error_rate_note(summary), f"Matched Miss reads every row at a false-detection rate of {rates}."]
    columns = [make_name_column(summary.rows), *(make_metric_column(summary, metric) for metric in metrics)]
    return make_table("operating_points", "Precision and recall", columns, notes)


def build_cost_table(summary: StudySummary) -> Table:
    metrics = ("parameters", "gflops", "scored_gflops", "size_mb", "latency_ms", "train_seconds")
    columns = [make_name_column(summary.rows), *(make_metric_column(summary, metric) for metric in metrics)]
    note = (
        "GFLOPs are for one square input, as papers count them, unless the resolution is native. GFLOPs as scored "
        "are the mean over the scored images. Size is at 16 bits."
    )
    return make_table("cost", "Size and speed", columns, [note, *iter_device_notes(summary, "Latency")])


def build_missing_runs_table(summary: StudySummary) -> Table:
    runs = [run for row in summary.rows for run in row.absent]
    columns = [
        make_name_column(row for row in summary.rows for _ in row.absent),
        make_column("Seed", (str(run.seed) for run in runs)),
        make_column("Run", (run.run_id for run in runs), "word"),
        make_column("State", (Cell(run.state, tone="bad") for run in runs), "word"),
        make_column("Cause", (run.cause or "" for run in runs), "prose"),
    ]
    return make_table("absent", "Runs without a result", columns, ["They are in no mean and no difference."])


def build_seed_count_table(sensitivity: PowerAnalysis) -> Table:
    """Return the seed counts per row that would detect smaller differences than the study can."""
    differences = (f"{100 * difference:.2f}" for difference, _ in sensitivity.required_seed_counts)
    columns = [
        make_column("True difference in mAP50 (points)", differences, "word"),
        make_column("Seeds a row", (f"{seed_count:,}" for _, seed_count in sensitivity.required_seed_counts)),
    ]
    note = (
        f"To be detected {POWER:.0%} of the time among "
        f"{format_count(sensitivity.comparison_count, 'comparison')}, if one "
        f"run varies by {100 * sensitivity.pooled_sd:.2f} points (SD, {sensitivity.degrees_of_freedom} degrees of "
        "freedom)."
    )
    return make_table("seeds", "Seeds needed for a smaller difference", columns, [note])


def _build_accuracy_table(summary: StudySummary) -> Table:
    rows, is_multi_size = summary.rows, len(summary.conditions.input_size) > 1
    keys = list(dict.fromkeys(summary.study.columns or DEFAULT_COLUMNS))
    ticks = make_tick_columns(summary)
    columns = [make_name_column(rows), *ticks, _make_count_column(rows)]
    sizes = make_column(
        "Input", (str(row.settings.input_size) if row.settings else "" for row in rows if is_multi_size)
    )
    for key in keys:
        key_columns = _make_chosen_columns(summary, key)
        if key == "interval" and ticks and not summary.study.columns:
            key_columns = [replace(column, is_secondary=True) for column in key_columns]
        columns += [sizes] * (key == "parameters") + key_columns
    columns += [sizes] * ("parameters" not in keys) + list(_make_start_columns(summary))
    has_official = any(row.official_metrics for row in rows) and not OFFICIAL_HEADINGS.keys().isdisjoint(keys)
    has_rates = "false_detection_rate" in keys or "miss_rate" in keys
    notes = [
        *_iter_comparison_notes(summary, has_differences="difference" in keys or "interval" in keys),
        "Rows were scored at different input sizes; each row's GFLOPs and FPS are for its own." * is_multi_size,
        _format_error_rate_note(summary, has_rates=has_rates) * any(key in THRESHOLD_COLUMNS for key in keys),
        "AP by size is mAP50:95; small is up to 32² and medium up to 96² original pixels."
        * any(key in SIZE_HEADINGS for key in keys),
        f"A class's column is its AP50. {select_classes(summary.classes)[1]}".strip() * ("ap50_per_class" in keys),
        "Official AP50 is under VisDrone's own protocol, which reads higher." * has_official,
    ]
    if unused_names := [f"“{column.heading}”" for column in ticks if Cell(TICK) not in column.cells]:
        notes.append(f"No row has {join_truncated(unused_names)}.")
    if "fps" in keys or "latency_ms" in keys:
        notes += iter_device_notes(summary, "FPS" if "fps" in keys else "Latency")
    return make_table("results", "Accuracy and cost", columns, notes)


def _make_chosen_columns(summary: StudySummary, key: str) -> list[Column]:
    """Return the columns for `key`, an entry of a study's `columns`."""
    rows = summary.rows
    if key == "difference":
        return [make_column("Δ mAP50", map(_make_difference_cell, rows) if rows[1:] else (), keep_with_previous=True)]
    if key == "interval":
        verdicts = map(_make_verdict_cell, rows) if any(row.verdict for row in rows) else ()
        verdict_column = make_column(VERDICT_HEADING, verdicts, "word", keep_with_previous=True)
        return [
            make_column(INTERVAL_HEADING, map(_format_difference_interval, rows), keep_with_previous=True),
            replace(verdict_column, is_secondary=True),  # the intervals give the same information
        ]
    if key == "ap50_per_class":
        classes, _ = select_classes(summary.classes)
        return [make_tinted_column(summary, name, name, lambda row: row.ap50_by_class) for name in classes]
    if key in OFFICIAL_HEADINGS:
        samples = [row.official_metrics.get(key.removeprefix("official_")) for row in rows]
        column = make_column(OFFICIAL_HEADINGS[key], map(make_score_cell, rows, samples))
        return [mark_best(summary, column, samples)] if any(samples) else []
    metric = select_gflops_metric(summary.conditions.input_size) if key == "gflops" else key
    column = make_metric_column(
        summary, metric, keep_with_previous=key in (PRIMARY_METRIC, "miss_rate", "gflops", "fps")
    )
    return [replace(column, heading=SIZE_HEADINGS.get(key, column.heading))]


def _make_count_column(rows: Sequence[RowSummary]) -> Column:
    cells = [
        Cell(f"{row.seed_count}/{row.planned_seed_count}", tone="bad") if row.absent else Cell(str(row.seed_count))
        for row in rows
    ]
    # A caption states a seed count that all rows have.
    return replace(make_column("n", cells), is_secondary=len(set(cells)) == 1 and not rows[0].absent)


def _make_comparison_columns(summary: StudySummary) -> list[Column]:
    return [
        make_name_column(summary.rows),
        _make_count_column(summary.rows),
        *(column for key in COMPARISON_COLUMNS for column in _make_chosen_columns(summary, key)),
        *_make_start_columns(summary),
    ]


def _make_start_columns(summary: StudySummary) -> Iterator[Column]:
    """Yield the loaded fraction, and the precision and anchor policy where the caption cannot state one for all."""
    rows = summary.rows
    if any(row.loaded_fraction is not None for row in rows):
        yield make_column(
            "Loaded",
            (f"{row.loaded_fraction or 0:.0%}" if row.seed_count and not row.is_external else "-" for row in rows),
        )
    if len(summary.conditions.precision) > 1:
        yield make_column("Trained in", ("/".join(row.precisions) or "-" for row in rows), "word")
    if not find_common_anchors(summary):
        yield make_column("Anchors", ("/".join(row.anchors) for row in rows), "word")


def _make_difference_cell(row: RowSummary) -> Cell:
    if row.is_baseline or PRIMARY_METRIC not in row.differences:
        return Cell("baseline" if row.is_baseline else "-", tone="quiet")
    text = MAP50_FORMAT.format_signed(row.differences[PRIMARY_METRIC].estimate)
    return Cell(f"{text}*", tone=VERDICT_TONES[row.verdict]) if row.verdict in ("better", "worse") else Cell(text)


def _format_difference_interval(row: RowSummary) -> str:
    difference = row.differences.get(PRIMARY_METRIC)
    return MAP50_FORMAT.format_interval(difference.interval) if difference and difference.interval else ""


def _make_verdict_cell(row: RowSummary) -> Cell:
    if row.verdict is None:
        return Cell("" if row.is_baseline else "not tested", tone="quiet")
    return Cell(row.verdict, tone=VERDICT_TONES[row.verdict])


def _iter_comparison_notes(summary: StudySummary, *, has_differences: bool = True) -> Iterator[str]:
    if has_seeds := any(row.seed_count > 1 for row in summary.rows):
        yield "± is the standard deviation over n seeds."
    if has_differences:
        yield from _iter_test_notes(summary, has_seeds)
    if any(row.loaded_fraction is not None for row in summary.rows):
        yield "Loaded is the part of the backbone's and neck's parameters that the starting weights filled."
    if any(row.is_external for row in summary.rows):
        yield (
            "An external row is another tool's detections, scored in the same way. Its training, input size and NMS "
            "are its own, and a cost marked as given was not measured here."
        )
    yield from summary.warnings
    yield from (f"“{row.name}”: {row.note}" for row in summary.rows if row.note)


def _iter_test_notes(summary: StudySummary, has_seeds: bool) -> Iterator[str]:
    if tested := [row.differences[PRIMARY_METRIC] for row in summary.rows if row.verdict]:
        pairing = "is paired by seed"
        if not all(difference.pair_count for difference in tested):
            has_pairs = any(difference.pair_count for difference in tested)
            pairing = "is paired by seed, except for an external row" if has_pairs else "has an unpaired Welch test"
        yield (
            f"Δ {pairing}. * marks a row that is better or worse than the baseline at the 5% level, corrected "
            "for the number of rows; other tested rows are not distinguishable from it."
        )
    elif len(summary.rows) > 1:
        yield "No Δ is tested."
    names_by_note: dict[str, list[str]] = {}
    for row in summary.rows:
        difference = row.differences.get(PRIMARY_METRIC)
        if difference and difference.note and not row.verdict and (has_seeds or difference.note not in ONE_SEED_NOTES):
            names_by_note.setdefault(difference.note, []).append(f"“{row.name}”")
    yield from (f"{join_truncated(names)}: {note}" for note, names in names_by_note.items())


def _format_error_rate_note(summary: StudySummary, *, has_rates: bool = True) -> str:
    threshold_split = summary.conditions.threshold_split
    best_f1 = f"each run's best F1{f' on {threshold_split}' if threshold_split else ''}"
    thresholds = (best_f1 if value is None else f"confidence {value}" for value in summary.conditions.confidence)
    operating_point = " and ".join(filter(None, ["IoU 0.5", " or ".join(thresholds)]))
    if not has_rates:
        return f"Precision, recall and F1 pool all classes, at {operating_point}."
    return f"False is 1 - precision and Miss 1 - recall, at {operating_point}."
