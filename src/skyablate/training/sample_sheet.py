"""A contact sheet of augmented training samples with their labels, for `skyablate data check`."""

import math
import warnings
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from skyablate.builders import build_dataset
from skyablate.config.schema import Settings
from skyablate.inference.visualizer import get_class_color
from skyablate.records import Split
from skyablate.structures import get_stride
from skyablate.utils.files import atomic_write
from skyablate.utils.progress import Reporter

COLUMNS, ROWS = 4, 3
_INCHES, _DOTS_PER_INCH = 4, 140


def draw_sheet(settings: Settings, split: Split, path: Path, reporter: Reporter) -> None:
    """Save a grid of samples of `split` to `path`. They come from the training dataset of a run with `settings`."""
    dataset = build_dataset(settings, split, get_stride(settings.levels.backbone[-1]))
    samples = [dataset[0, index % len(split.records)] for index in range(COLUMNS * ROWS)]
    labels = np.unique(np.concatenate([sample.boxes[:, 4] for sample in samples])).astype(int).tolist()
    colors = {label: "#{:02x}{:02x}{:02x}".format(*get_class_color(label)) for label in labels}
    legend_inches = 0.15 + 0.3 * math.ceil(len(labels) / 8)

    height = ROWS * _INCHES + legend_inches
    figure = Figure(figsize=(COLUMNS * _INCHES, height), dpi=_DOTS_PER_INCH)
    grid = {"left": 0, "right": 1, "top": 1, "bottom": legend_inches / height, "wspace": 0.01, "hspace": 0.01}
    for axes, sample in zip(figure.subplots(ROWS, COLUMNS, gridspec_kw=grid).flat, samples, strict=True):
        axes.set_axis_off()
        axes.imshow(sample.image, extent=(0, sample.image.shape[1], sample.image.shape[0], 0))
        for left, top, right, bottom, label in sample.boxes.tolist():
            size = right - left, bottom - top
            axes.add_artist(Rectangle((left, top), *size, fill=False, edgecolor=colors[int(label)], linewidth=0.7))
    # The class index identifies a name in a script that the font lacks.
    legend_handles = [
        Patch(facecolor=colors[label], edgecolor="black", label=f"{label}: {split.classes[label][:24]}")
        for label in labels
    ]
    for text in figure.legend(
        handles=legend_handles, loc="lower center", ncols=8, frameon=False, fontsize=12
    ).get_texts():
        text.set_parse_math(False)
    with atomic_write(path) as temporary_path, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(temporary_path, pil_kwargs={"quality": 92, "subsampling": 0})
