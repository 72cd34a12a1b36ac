"""The matplotlib charts of a report. A `plot_*` function returns None if there is too little data for its chart."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from skyablate.analysis.diagnostics import RowDiagnostics, StudyDiagnostics
from skyablate.analysis.summary_types import PRIMARY_METRIC, Interval, RowSummary, StudySummary
from skyablate.config.overrides import get_override_key
from skyablate.report.formatting import MAP50_FORMAT
from skyablate.report.plots import style
from skyablate.report.tables.diagnostics import (
    UNDETECTED_LABEL,
    UNMATCHED_LABEL,
    collect_error_counts,
    normalize_confusion,
)

Series = tuple[Sequence[float], Sequence[float]]  # x values, y values
VERDICT_COLORS: dict[str | None, str] = {"better": style.BLUE, "worse": style.VERMILION}
PLOTTED_ERRORS = ("Class", "Location", "Duplicate", "Background", "Missed")
ERROR_COLORS = dict(zip(PLOTTED_ERRORS, (*style.PALETTE[:4], "#b8bec8"), strict=True))
MARKERS_PER_LINE = 5
MIN_LOG_SCALE_RATIO = 10
MAX_ANNOTATED_MATRIX_SIZE = 13  # above this, a cell is too small for its text


class _ForestEntry(NamedTuple):
    estimate: float
    interval: Interval | None
    verdict: str | None = None


def plot_seed_forest(summary: StudySummary) -> Figure | None:
    """Plot each row's mAP50 difference from the baseline, with its confidence interval over seeds."""
    entries = {
        row.name: _ForestEntry(difference.estimate, difference.interval, row.verdict)
        for row in summary.rows
        if not row.is_baseline and (difference := row.differences.get(PRIMARY_METRIC))
    }
    return _plot_forest([row.name for row in summary.rows if not row.is_baseline], entries)


def plot_bootstrap_forest(diagnostics: StudyDiagnostics) -> Figure | None:
    """Plot each row's mAP50 difference from the baseline, with its bootstrap interval over images."""
    differences = {name: row.bootstrap.difference for name, row in diagnostics.rows.items() if row.bootstrap}
    entries = {name: _ForestEntry(value.estimate, value.interval) for name, value in differences.items() if value}
    return _plot_forest(list(entries), entries)


def plot_accuracy_by_cost(
    summary: StudySummary, rows: Sequence[RowSummary], cost_metric: str, x_label: str
) -> Figure | None:
    rows = [row for row in rows if PRIMARY_METRIC in row.metrics and cost_metric in row.metrics]
    if len(rows) < 2:
        return None
    figure, axes = style.create_figure(x_label, "mAP50 (%)")
    row_styles, handles = style.assign_row_styles(summary), {}
    costs = [row.metrics[cost_metric].mean for row in rows]
    for row, cost in zip(rows, costs, strict=True):
        score, row_style = row.metrics[PRIMARY_METRIC], row_styles[row.name]
        if score.sd:
            axes.vlines(cost, 100 * (score.mean - score.sd), 100 * (score.mean + score.sd), row_style["color"])
        (handles[row.name],) = axes.plot(cost, 100 * score.mean, ls="", markersize=7, mec="white", mew=0.5, **row_style)
    if max(costs) > MIN_LOG_SCALE_RATIO * min(costs) > 0:
        axes.set_xscale("log")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.margins(0.08)
    style.add_legend(figure, handles)
    return figure


def plot_accuracy_by_resolution(summary: StudySummary) -> Figure | None:
    """Plot one line for each group of rows that differ only in `resolution`."""
    groups: dict[tuple[str, ...], dict[int, RowSummary]] = defaultdict(dict)
    for row in summary.rows:
        if row.settings and row.settings.input_size != "native" and PRIMARY_METRIC in row.metrics:
            overrides = tuple(
                sorted(override for override in row.overrides if get_override_key(override) != "resolution")
            )
            groups[overrides][row.settings.input_size] = row
    if all(len(row_by_size) < 2 for row_by_size in groups.values()):
        return None
    figure, axes = style.create_figure("Input size (px)", "mAP50 (%)")
    handles = {}
    for index, (overrides, row_by_size) in enumerate(groups.items()):
        scores = [row_by_size[size].metrics[PRIMARY_METRIC] for size in sorted(row_by_size)]
        means, deviations = [100 * score.mean for score in scores], [100 * (score.sd or 0) for score in scores]
        name = _find_name_prefix([row.name for row in row_by_size.values()], summary) or " ".join(overrides)
        error_bars = axes.errorbar(sorted(row_by_size), means, deviations, **style.get_series_style(index))
        handles[name or "baseline"] = error_bars.lines[0]
    axes.set_xticks(sorted({size for row_by_size in groups.values() for size in row_by_size}))
    axes.margins(0.08)
    style.add_legend(figure, handles)
    return figure


def plot_loss_curves(summary: StudySummary) -> Figure | None:
    """Plot the sum of each row's training loss terms by epoch."""
    series = {}
    for row in summary.rows:
        terms = [curve for name, curve in row.curves.items() if name.endswith("_loss") and name != "val_loss"]
        if terms and all(term.epochs == terms[0].epochs for term in terms):
            series[row.name] = terms[0].epochs, np.sum([term.values for term in terms], axis=0).tolist()
    return _plot_lines(summary, series, "Epoch", "Training loss")


def plot_accuracy_curves(summary: StudySummary) -> Figure | None:
    curves = {row.name: row.curves[PRIMARY_METRIC] for row in summary.rows if PRIMARY_METRIC in row.curves}
    series = {name: (curve.epochs, _to_percent(curve.values)) for name, curve in curves.items()}
    return _plot_lines(summary, series, "Epoch", "mAP50 (%)")


def plot_precision_recall(summary: StudySummary, diagnostics: StudyDiagnostics) -> Figure | None:
    curves = {name: row.precision_recall for name, row in diagnostics.rows.items() if row.precision_recall.recall}
    series = {name: (_to_percent(curve.recall), _to_percent(curve.precision)) for name, curve in curves.items()}
    if figure := _plot_lines(summary, series, "Recall (%)", "Precision (%)"):
        figure.axes[0].set(xlim=(0, 100), ylim=(0, 102))
    return figure


def plot_error_counts(diagnostics: StudyDiagnostics) -> Figure | None:
    """Plot one stacked bar per row, with a segment for each error type."""
    if not diagnostics.rows:
        return None
    figure, axes = style.create_categorical_figure(list(diagnostics.rows), "Errors over the split")
    counts, offsets, handles = collect_error_counts(diagnostics), np.zeros(len(diagnostics.rows)), {}
    for name, color in ERROR_COLORS.items():
        handles[name] = axes.barh(range(len(offsets)), counts[name], 0.66, offsets, color=color, ec="white", lw=0.4)
        offsets = offsets + counts[name]
    style.add_legend(figure, handles)
    return figure


def plot_confusion_matrix(row_name: str, row: RowDiagnostics) -> Figure:
    fractions, size = normalize_confusion(row), len(row.classes) + 1
    figure = Figure((style.FIGURE_WIDTH, min(3.7, 1.6 + 0.16 * size)), layout="constrained")
    axes = figure.add_subplot(xlabel="Detected as", ylabel="True class")
    axes.set_title(style.wrap_label(row_name, 26), loc="left")
    axes.pcolormesh(fractions, cmap="Blues", vmin=0, vmax=1, edgecolor="white", linewidth=0.5)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labelsize=min(7, 145 / size))
    labels, centers = [style.wrap_label(name, 16) for name in row.classes], np.arange(size) + 0.5
    axes.set_xticks(centers, [*labels, UNDETECTED_LABEL], rotation=40, ha="right", rotation_mode="anchor")
    axes.set_yticks(centers, [*labels, UNMATCHED_LABEL])
    if size <= MAX_ANNOTATED_MATRIX_SIZE:
        for y, x in np.argwhere(fractions >= 0.005).tolist():
            text, color = f"{100 * fractions[y, x]:.0f}", "white" if fractions[y, x] > 0.55 else style.TEXT_COLOR
            axes.text(x + 0.5, y + 0.5, text, ha="center", va="center", color=color, size=6, in_layout=False)
    return figure


def _plot_forest(names: Sequence[str], entries: Mapping[str, _ForestEntry]) -> Figure | None:
    if not entries:
        return None
    figure, axes = style.create_categorical_figure(names, "Δ mAP50 from the baseline (points)")
    axes.axvline(0, color=style.TEXT_COLOR, linewidth=0.8)
    axes.margins(x=0.08)
    right_margin: Any = {"xycoords": ("axes fraction", "data"), "xytext": (6, 0), "textcoords": "offset points"}
    for y, name in enumerate(names):
        text, color = "no result", style.MUTED_COLOR
        if name in entries:
            estimate, interval, verdict = entries[name]
            is_significant, color = verdict in VERDICT_COLORS, VERDICT_COLORS.get(verdict, color)
            if interval:
                axes.plot(_to_percent(interval), [y, y], color=color, linewidth=1.6)
            else:
                axes.plot([0, 100 * estimate], [y, y], ":", color=color, linewidth=0.8)
            axes.plot(100 * estimate, y, "o", color=color, markerfacecolor=color if is_significant else "white")
            text = MAP50_FORMAT.format_signed(estimate).replace("-", "\N{MINUS SIGN}") + "*" * is_significant
        axes.annotate(text, (1, y), va="center", color=color, **right_margin)
    return figure


def _plot_lines(summary: StudySummary, series: Mapping[str, Series], x_label: str, y_label: str) -> Figure | None:
    if all(len(x) < 2 for x, _ in series.values()):
        return None
    figure, axes = style.create_figure(x_label, y_label)
    row_styles, handles = style.assign_row_styles(summary), {}
    for name, (x, y) in series.items():
        # Markers distinguish the lines in grayscale print and for color-blind readers.
        marker_indices = np.unique(np.searchsorted(x, np.linspace(x[0], x[-1], MARKERS_PER_LINE))).tolist()
        (handles[name],) = axes.plot(x, y, markevery=marker_indices, markersize=3.5, **row_styles[name])
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    style.add_legend(figure, handles)
    return figure


def _to_percent(fractions: Sequence[float]) -> list[float]:
    return [100 * fraction for fraction in fractions]


def _find_name_prefix(names: Sequence[str], summary: StudySummary) -> str:
    """Return `YOLOv5s` for `YOLOv5s at 640` and `YOLOv5s at 1024`, or "" if another row has that prefix too."""
    aligned_words = zip(*(name.split() for name in names), strict=False)
    common_words = [words[0] for words in takewhile(lambda words: len(set(words)) == 1, aligned_words)]
    prefix = " ".join(common_words).removesuffix(" at").rstrip(" ,@")
    return "" if any(row.name.startswith(prefix) for row in summary.rows if row.name not in names) else prefix
