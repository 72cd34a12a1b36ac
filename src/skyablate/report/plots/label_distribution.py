"""The label-distribution figure: instances per class, box centers and box sizes."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure

from skyablate.data.label_distribution import SIZE_LIMITS, LabelDistribution, select_frequent_classes
from skyablate.metrics.box_table import Floats
from skyablate.report.formatting import format_count
from skyablate.report.plots import style
from skyablate.report.plots.saving import save_figure

MAX_BAR_COUNT, BIN_COUNT, MAX_TICK_COUNT = 20, 48, 7
COLORMAP = ListedColormap(colormaps["Blues"](np.linspace(0.25, 1, 64)))  # a single box is still visible on white
# In inches.
PANEL_SIDE, BOTTOM_MARGIN, TOP_MARGIN, LABEL_WIDTH = 1.7, 0.52, 0.24, 1.0
CENTERS_LEFT, SIZES_LEFT = 2.95, 5.18


def plot_label_distribution(distribution: LabelDistribution) -> Figure:
    """Plot the three panels of `distribution`, which must have at least one box."""
    counts = np.bincount(distribution.labels, minlength=len(distribution.classes))
    is_complete = len(counts) <= MAX_BAR_COUNT
    labels = np.arange(len(counts)) if is_complete else select_frequent_classes(distribution.labels, MAX_BAR_COUNT)
    names = [style.wrap_to_width(distribution.classes[label], LABEL_WIDTH) for label in labels]
    bar_height = 0.01 + 0.11 * max(name.count("\n") + 1 for name in names)
    height = max(PANEL_SIDE, bar_height * len(names))
    figure = Figure((style.PAGE_WIDTH, BOTTOM_MARGIN + height + TOP_MARGIN))

    axes = style.add_axes(figure, LABEL_WIDTH + 0.05, BOTTOM_MARGIN, CENTERS_LEFT - LABEL_WIDTH - 0.6, height)
    axes.bar_label(
        axes.barh(range(len(names)), counts[labels], 0.7, color=style.BLUE), fmt="{:,.0f}", padding=2, size=6
    )
    axes.set_yticks(range(len(names)), names)
    axes.set(xticks=[], xlim=(0, 1.35 * counts.max()), ylim=(len(names) - 0.5, -0.5))
    axes.set_xlabel("" if is_complete else f"The {len(names)} most frequent\nof {len(counts):,} classes")
    axes.tick_params(length=0)
    axes.spines["bottom"].set_visible(False)
    axes.set_title("Instances per class", y=1)

    bottom = BOTTOM_MARGIN + height - PANEL_SIDE
    axes = style.add_axes(figure, CENTERS_LEFT, bottom, PANEL_SIDE, PANEL_SIDE)
    _draw_histogram(axes, distribution.centers, 0, 1)
    axes.set(xlabel="x / image width", ylabel="y / image height", xticks=[0, 0.5, 1], yticks=[0, 0.5, 1], ylim=(1, 0))
    axes.set_title("Box centers", y=1)
    _draw_sizes(style.add_axes(figure, SIZES_LEFT, bottom, PANEL_SIDE, PANEL_SIDE), distribution)
    return figure


def describe_label_distribution(distribution: LabelDistribution) -> str:
    """Return the caption of the figure."""
    small, medium = SIZE_LIMITS
    return (
        f"The {distribution.split_name} split: {format_count(len(distribution.labels), 'object')} in "
        f"{format_count(distribution.image_count, 'image')}. A darker cell has more boxes, on a logarithmic scale. "
        f"The lines are the areas {small}² and {medium}² px, at which small and medium objects end."
    )


def save_label_distribution(distribution: LabelDistribution, png_path: Path) -> None:
    """Write the figure to `png_path`, and beside it as a PDF file."""
    with style.use_report_style():
        save_figure(plot_label_distribution(distribution), [png_path, png_path.with_suffix(".pdf")])


def _draw_sizes(axes: Axes, distribution: LabelDistribution) -> None:
    """Draw width against height in log2 coordinates, in which a constant area is a straight line."""
    # Most labels have whole pixels, which would leave empty stripes between the cells of the smallest sizes.
    dither = np.random.default_rng(0).uniform(-0.5, 0.5, distribution.sides.shape)
    sides = np.log2((distribution.sides + dither).clip(min=1))
    low, high = min(int(sides.min()), 3), max(int(sides.max()) + 1, 8)
    _draw_histogram(axes, sides, low, high)
    ticks = range(low, high + 1, 1 + (high - low) // MAX_TICK_COUNT)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(ticks, [str(2**tick) for tick in ticks])
    axes.set(xlabel="Width (px)", ylabel="Height (px)", xlim=(low, high), ylim=(low, high))
    axes.set_title("Box sizes", y=1)
    for limit in SIZE_LIMITS:
        exponent = np.log2(limit)
        axes.axline((exponent, exponent), slope=-1, color=style.VERMILION, linewidth=0.8, linestyle="--")
        x = max(low, 2 * exponent - high) + 0.12 * (high - low)
        axes.text(x, 2 * exponent - x, f"{limit}²", color=style.VERMILION, size=6, va="bottom")
    small, medium, large = (f"{count / len(sides):.1%}" for count in distribution.size_counts)
    text = f"small {small}, medium {medium}, large {large}"
    axes.annotate(text, (1.04, 0), (0, -28), "axes fraction", "offset points", ha="right", va="top", size=6)


def _draw_histogram(axes: Axes, points: Floats, low: float, high: float) -> None:
    """Draw the counts of `points` (n, 2), clipped to [`low`, `high`], in BIN_COUNT x BIN_COUNT cells."""
    x, y = points.clip(low, high).T
    counts = np.histogram2d(y, x, BIN_COUNT, [(low, high)] * 2)[0]
    colors = COLORMAP(LogNorm(1, max(2, counts.max()))(counts), bytes=True)
    axes.imshow(colors, extent=(low, high, low, high), origin="lower", interpolation="none")
    axes.spines[:].set_visible(True)
