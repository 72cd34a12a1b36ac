"""The matplotlib style of every plot. A figure is as wide as one column or both columns of a paper."""

import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any
from unittest.mock import patch

import matplotlib
from fontTools.subset import Options
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from rich.cells import cell_len

from skyablate.analysis.summary_types import StudySummary

FIGURE_WIDTH, FIGURE_HEIGHT, PAGE_WIDTH, PAGE_HEIGHT, LINE_HEIGHT = 3.5, 2.2, 7.0, 8.5, 0.135  # inches
DPI, CHARACTERS_PER_INCH = 300, 17
TEXT_COLOR, MUTED_COLOR, GRID_COLOR = "#1c2330", "#5d6675", "#e3e6eb"
# The palette of Okabe and Ito, then that of Paul Tol: both are designed for color-blind readers.
BLUE, VERMILION, SKY_BLUE = "#0072b2", "#d55e00", "#56b4e9"
PALETTE = (BLUE, "#e69f00", "#009e73", "#cc79a7", SKY_BLUE, VERMILION, "#332288", "#999933", "#882255")
MARKERS = ("s", "^", "D", "v", "X", "<", ">", "p", "h", "*")
# matplotlib's default font has no Chinese, Japanese or Korean glyphs.
FALLBACK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei", "WenQuanYi Zen Hei")
MAX_LABEL_LINES = 8


@cache
def find_font_families() -> list[str]:
    installed_names = {font.name for font in fontManager.ttflist}
    return ["DejaVu Sans", *[name for name in FALLBACK_FONTS if name in installed_names][:1]]


def _create_subset_options(**arguments: Any) -> Any:
    """Return font subsetting options that drop the layout tables, which are slow to parse and unused in a PDF."""
    options = Options(**arguments)
    options.drop_tables = [*options.drop_tables, "GDEF", "GPOS", "GSUB", "MATH", "kern"]
    return options


@contextmanager
def use_report_style() -> Iterator[None]:
    rc_params: Any = {
        "text.parse_math": False,
        "text.usetex": False,
        "font.family": find_font_families(),
        "font.size": 7,
        "pdf.fonttype": 42,  # publishers reject the default, Type 3
        **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], TEXT_COLOR),
        **dict.fromkeys(["axes.edgecolor", "xtick.color", "ytick.color"], MUTED_COLOR),
        **dict.fromkeys(["axes.spines.top", "axes.spines.right", "legend.frameon"], False),
        **dict.fromkeys(["axes.linewidth", "grid.linewidth", "xtick.major.width", "ytick.major.width"], 0.6),
        "axes.formatter.useoffset": False,
        "axes.axisbelow": True,
        "axes.titlesize": 7,
        "grid.color": GRID_COLOR,
        "legend.fontsize": 6.5,
        "lines.linewidth": 1.2,
        "lines.markersize": 5,
    }
    # matplotlib has no setting for the options with which it subsets a font.
    subset_patch = patch("fontTools.subset.Options", _create_subset_options)
    with matplotlib.rc_context(rc_params), subset_patch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def wrap_label(name: str, width: int = 23) -> str:
    """Wrap `name` to `width` cells. Truncation is a last resort: the rows of a sweep may differ in any one word."""
    width = max(4, width * len(name) // max(1, cell_len(name)))
    name = " ".join(word.replace("=", "= ", 1) if len(word) > width else word for word in name.split())
    return "\n".join(textwrap.wrap(name, width, break_on_hyphens=False, max_lines=MAX_LABEL_LINES, placeholder="…"))


def wrap_to_width(name: str, width: float) -> str:
    """Wrap `name` to `width` inches."""
    return wrap_label(name, int(CHARACTERS_PER_INCH * width))


def add_axes(figure: Figure, left: float, bottom: float, width: float, height: float) -> Axes:
    """Add axes at a position in inches."""
    figure_width, figure_height = figure.get_size_inches()
    return figure.add_axes((left / figure_width, bottom / figure_height, width / figure_width, height / figure_height))


def get_series_style(index: int) -> dict[str, Any]:
    return {"color": PALETTE[index % len(PALETTE)], "marker": MARKERS[index % len(MARKERS)]}


def assign_row_styles(summary: StudySummary) -> dict[str, dict[str, Any]]:
    """Return the keyword arguments of `Axes.plot` by row name, so that a row has the same style in every plot."""
    indices, baseline_style = count(), {"color": TEXT_COLOR, "marker": "o", "zorder": 3}
    return {row.name: baseline_style if row.is_baseline else get_series_style(next(indices)) for row in summary.rows}


def create_figure(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure((FIGURE_WIDTH, FIGURE_HEIGHT), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.grid()
    axes.locator_params(nbins=6)
    return figure, axes


def create_categorical_figure(names: Sequence[str], x_label: str) -> tuple[Figure, Axes]:
    """Create a figure whose y axis lists `names` from top to bottom, with `names[i]` at y = i."""
    labels = [wrap_label(name) for name in names]
    row_height = 0.075 + 0.115 * max(label.count("\n") + 1 for label in labels)
    figure = Figure((FIGURE_WIDTH, 0.6 + row_height * len(names)), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylim=(len(names) - 0.5, -0.5))
    axes.set_yticks(range(len(names)), labels)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    axes.locator_params(axis="x", nbins=5)
    return figure, axes


def add_legend(figure: Figure, handles: dict[str, Any]) -> None:
    """Add a legend below the axes, where it covers no data, and enlarge `figure` so that the axes keep their size."""
    labels = [wrap_label(name, 26) for name in handles]
    column_count = 3 if max(cell_len(line) for label in labels for line in label.split("\n")) <= 16 else 2
    line_count = math.ceil(len(labels) / column_count) * max(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + LINE_HEIGHT * line_count)
    spacing: Any = {"columnspacing": 1, "handlelength": 1.4, "handletextpad": 0.4, "borderpad": 0.4}
    figure.legend(list(handles.values()), labels, loc="outside lower center", ncols=column_count, **spacing)
