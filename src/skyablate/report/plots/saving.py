"""Write a figure as image files and as a PDF file."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from skyablate.report.plots.style import DPI
from skyablate.utils.files import atomic_write

JPEG_WIDTH = 1440  # pixels; a JPEG file is a preview for the pages, which split it into up to five equal columns


def save_figure(figure: Figure, paths: Sequence[Path]) -> None:
    """Write `figure` to each of `paths`, which end in `.png`, `.jpg` or `.pdf`. Call it under `use_report_style`."""
    figure.set_dpi(DPI)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    image = Image.frombytes("RGBA", canvas.get_width_height(), canvas.buffer_rgba()).convert("RGB")
    # `savefig` would repeat the layout, which takes longer than drawing.
    figure.set_layout_engine(None)
    for path in paths:
        with atomic_write(path) as temporary_path:
            if path.suffix == ".pdf":
                figure.savefig(temporary_path, dpi=DPI, metadata={"CreationDate": None})
            elif path.suffix == ".png":
                image.save(temporary_path, dpi=(DPI, DPI), compress_level=3)
            else:
                size = JPEG_WIDTH, round(JPEG_WIDTH * image.height / image.width)
                image.resize(size, Image.Resampling.HAMMING).save(temporary_path, quality=85, subsampling=0)
