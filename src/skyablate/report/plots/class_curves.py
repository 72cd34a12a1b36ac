"""Precision-recall curves by class. The layouts are fixed, because a report has a figure for every row."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from rich.cells import cell_len

from skyablate.analysis.diagnostics import MAX_CURVE_CLASSES, ClassCurves
from skyablate.metrics.box_table import Floats
from skyablate.report.formatting import format_percent
from skyablate.report.plots import style
from skyablate.report.plots.style import FIGURE_WIDTH, LINE_HEIGHT, PAGE_WIDTH

MEAN_LABEL = "all classes"
RECALL = np.linspace(0, 100, 101)
LINE_STYLES = ("-", "--", ":")  # one for each pass through the palette
MAX_COLUMN_COUNT = 6
LEFT_MARGIN, RIGHT_MARGIN, AXIS_HEIGHT, GAP, PLOT_HEIGHT, HANDLE_WIDTH = 0.44, 0.13, 0.4, 0.2, 2.1, 0.2  # inches


def plot_row_curves(row_name: str, curves: ClassCurves) -> Figure:
    """Plot a curve per class and their mean, each with its AP50 in the legend."""
    series: list[tuple[str, Floats, dict[str, Any]]] = []
    for index, (name, precision) in enumerate(curves.by_class.items()):
        line_style = LINE_STYLES[index // len(style.PALETTE)]
        series.append((name, precision, {"color": style.get_series_style(index)["color"], "ls": line_style, "lw": 0.9}))
    series.append((MEAN_LABEL, curves.mean, {"color": style.TEXT_COLOR, "lw": 1.8}))
    title = style.wrap_to_width(row_name, FIGURE_WIDTH - LEFT_MARGIN - 0.5)
    entries = [(f"{name} {format_percent(precision.mean())}", options) for name, precision, options in series]
    figure, top = _create_figure(FIGURE_WIDTH, _measure_height(title) + PLOT_HEIGHT, entries)
    axes = _add_axes(figure, LEFT_MARGIN, top - _measure_height(title), FIGURE_WIDTH - LEFT_MARGIN - RIGHT_MARGIN)
    axes.set(xlabel="Recall (%)", ylabel="Precision (%)")
    axes.set_title(title, loc="left", y=1, pad=3)
    for _, precision, options in series:
        axes.plot(RECALL, 100 * precision, **options)
    return figure


def plot_class_panels(curves: Mapping[str, ClassCurves], row_styles: Mapping[str, dict[str, Any]]) -> Figure:
    """Plot a panel per class and one for their mean, each with a curve for every row of `curves` that has the class."""
    names = list(dict.fromkeys(name for row in curves.values() for name in row.by_class))[:MAX_CURVE_CLASSES]
    panels = [
        (name, {key: row.by_class[name] for key, row in curves.items() if name in row.by_class}) for name in names
    ]
    panels.append((MEAN_LABEL, {key: row.mean for key, row in curves.items()}))
    line_count = math.ceil(len(panels) / (4 if len(panels) <= 12 else MAX_COLUMN_COUNT))
    column_count = math.ceil(len(panels) / line_count)
    width = (PAGE_WIDTH - LEFT_MARGIN - RIGHT_MARGIN + GAP) / column_count - GAP
    titles, height = [style.wrap_to_width(name, width) for name, _ in panels], min(width, 1.4)
    title_height = max(map(_measure_height, titles))
    options = {name: {**row_styles[name], "lw": 0.9, "markersize": 2.5} for name in curves}
    figure, top = _create_figure(PAGE_WIDTH, line_count * (title_height + height), list(options.items()))
    for index, (title, (_, precision_by_row)) in enumerate(zip(titles, panels, strict=True)):
        line, column = divmod(index, column_count)
        axes_top = top - line * (title_height + height) - title_height
        axes = _add_axes(figure, LEFT_MARGIN + column * (width + GAP), axes_top, width, height, tick_count=3)
        axes.set_title(title, y=1, pad=3)
        has_x_labels = index + column_count >= len(panels)
        axes.tick_params(labelleft=not column, labelbottom=has_x_labels)
        axes.set(xlabel="Recall (%)" * has_x_labels, ylabel="Precision (%)" * (not column))
        for offset, (name, precision) in enumerate(precision_by_row.items()):
            # Markers distinguish the lines in grayscale print, and are staggered so that they do not coincide.
            axes.plot(RECALL, 100 * precision, markevery=(3 + 7 * offset % 25, 25), **options[name])
    return figure


def _measure_height(title: str) -> float:
    return LINE_HEIGHT * (title.count("\n") + 1.8)


def _create_figure(width: float, plot_height: float, entries: list[tuple[str, dict[str, Any]]]) -> tuple[Figure, float]:
    """Return a figure with a legend of (label, line options) `entries` at the bottom, and its height in inches.

    `Figure.legend` measures each label several times per file, which takes longer than the rest of the figure.
    """
    usable_width, longest = width - 2 * RIGHT_MARGIN, max(cell_len(label) for label, _ in entries)
    column_count = int(usable_width / (HANDLE_WIDTH + 0.1 + longest / style.CHARACTERS_PER_INCH))
    column_count = min(max(column_count, 2), len(entries))
    column_width = usable_width / column_count
    labels = [style.wrap_to_width(label, column_width - HANDLE_WIDTH - 0.1) for label, _ in entries]
    line_counts = [
        max(label.count("\n") + 1 for label in labels[start : start + column_count])
        for start in range(0, len(labels), column_count)
    ]
    legend_height = LINE_HEIGHT * (sum(line_counts) + 0.4)
    figure = Figure((width, plot_height + AXIS_HEIGHT + legend_height))
    for index, (label, (_, options)) in enumerate(zip(labels, entries, strict=True)):
        line, column = divmod(index, column_count)
        x, y = RIGHT_MARGIN + column * column_width, legend_height - LINE_HEIGHT * sum(line_counts[:line])
        xs, ys = np.linspace(x, x + HANDLE_WIDTH, 3), [y - 0.4 * LINE_HEIGHT] * 3
        figure.add_artist(Line2D(xs, ys, markevery=[1], transform=figure.dpi_scale_trans, **options))
        figure.text(x + HANDLE_WIDTH + 0.05, y, label, va="top", size=6.5, transform=figure.dpi_scale_trans)
    return figure, figure.get_figheight()


def _add_axes(
    figure: Figure, left: float, top: float, width: float, height: float = PLOT_HEIGHT, tick_count: int = 6
) -> Axes:
    axes, ticks = style.add_axes(figure, left, top - height, width, height), np.linspace(0, 100, tick_count)
    axes.set(xticks=ticks, yticks=ticks, xlim=(0, 100), ylim=(0, 102))
    # Fixed label positions spare matplotlib from measuring the tick labels.
    axes.xaxis.set_label_coords(0.5, -0.22 / height)
    axes.yaxis.set_label_coords(-0.28 / width, 0.5)
    axes.grid()
    return axes
