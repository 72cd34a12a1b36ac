"""The figure of `skyablate heatmap`: one row per image, with the image and then one activation map per model."""

from collections.abc import Sequence

import cv2
import matplotlib
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from numpy.typing import NDArray

from skyablate.records import Pixels
from skyablate.report.plots.style import LINE_HEIGHT, PAGE_WIDTH, add_axes, wrap_to_width

COLORMAP, OPACITY = "turbo", 0.55
# In inches. The figure spans both columns of a paper, unless its panels would be too small.
MIN_PANEL_WIDTH, GAP, COLORBAR_HEIGHT, COLORBAR_WIDTH = 1.0, 0.04, 0.3, 1.6
MAX_PANEL_ASPECT = 2


def overlay_map(image: Pixels, activation_map: NDArray[np.float32]) -> Pixels:
    """Blend the RGB `image` with `activation_map`, which covers the same area at any size, scaled to its range."""
    is_larger = activation_map.shape[1] > image.shape[1]
    resized = cv2.resize(
        activation_map, image.shape[1::-1], interpolation=cv2.INTER_AREA if is_larger else cv2.INTER_LINEAR
    )
    colors = matplotlib.colormaps[COLORMAP]((resized - resized.min()) / (np.ptp(resized) or 1), bytes=True)[..., :3]
    return np.asarray(cv2.addWeighted(colors, OPACITY, image, 1 - OPACITY, 0))


def plot_heatmaps(
    images: Sequence[Pixels], maps: Sequence[Sequence[NDArray[np.float32]]], labels: Sequence[str]
) -> Figure:
    """Draw `maps[model][image]` over `images`. `labels` has the title of each model."""
    column_count = len(labels) + 1
    width = max(PAGE_WIDTH, column_count * (MIN_PANEL_WIDTH + GAP))
    panel_width = width / column_count - GAP
    titles = [wrap_to_width(label, panel_width) for label in ("Input", *labels)]
    title_height = 2 * GAP + LINE_HEIGHT * max(title.count("\n") + 1 for title in titles)
    row_heights = [panel_width * min(image.shape[0] / image.shape[1], MAX_PANEL_ASPECT) for image in images]
    height = title_height + sum(row_heights) + GAP * len(images) + COLORBAR_HEIGHT
    figure = Figure((width, height))

    top = height - title_height
    for row, (image, row_height) in enumerate(zip(images, row_heights, strict=True)):
        for column, panel in enumerate([image, *(overlay_map(image, model_maps[row]) for model_maps in maps)]):
            axes = add_axes(figure, GAP / 2 + column * (panel_width + GAP), top - row_height, panel_width, row_height)
            axes.imshow(panel)
            axes.set_axis_off()
            if not row:
                axes.set_title(titles[column], pad=3)
        top -= row_height + GAP
    axes = add_axes(figure, (width - COLORBAR_WIDTH) / 2, COLORBAR_HEIGHT / 3, COLORBAR_WIDTH, COLORBAR_HEIGHT / 3)
    figure.colorbar(ScalarMappable(cmap=COLORMAP), axes, orientation="horizontal", ticks=[])
    for x, alignment, text in ((-0.03, "right", "Low"), (1.03, "left", "High")):
        axes.text(x, 0.45, text, ha=alignment, va="center", transform=axes.transAxes)
    return figure
