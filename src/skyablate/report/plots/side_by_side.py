"""The ground truth and the detections of several rows on one image. Boxes and text are vector graphics in a PDF."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.backend_bases import RendererBase
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox
from PIL import Image

from skyablate.analysis.image_comparison import ImageComparison, Region
from skyablate.config.schema import RasterSettings
from skyablate.data.decoding import decode_image
from skyablate.records import Boxes, Pixels
from skyablate.report.plots.style import DPI, LINE_HEIGHT, PAGE_HEIGHT, PAGE_WIDTH, wrap_to_width

# Light colors, because each line is drawn over a black one.
GROUND_TRUTH_COLOR, IGNORED_COLOR = "#2eea8b", "#c8c8c8"
FOUND_COLOR, MISSED_COLOR, FALSE_COLOR = "#38c6ff", "#fff23d", "#ff4f2b"
GAP, SWATCH_SIDE = 0.04, 0.06  # inches
LINE_WIDTHS, BORDER_WIDTH, MIN_BOX_SIDE = (0.48, 0.8), 0.2, 1.0  # points
COLUMN_COUNTS = (3, 4, 2, 5)  # in order of preference
MAX_PANEL_ASPECT = 1.2  # height / width of the whole image; a taller image is drawn narrower than its column


class _BoxGroup(NamedTuple):
    label: str
    color: str
    boxes: Boxes


class _Panel(NamedTuple):
    title: str
    raster: RasterSettings
    groups: list[_BoxGroup]


class _Layout(NamedTuple):
    column_count: int
    titles: list[str]
    # In inches.
    image_width: float
    title_height: float
    cell_height: float
    figure_height: float


class _PixelArtist(Artist):
    """Draws RGBA `pixels`, bottom row first, unscaled at `DPI`, with their lower left corner at `corner` in inches.

    Unlike `imshow` it does not resample, and a PDF stores an array once however many panels show it.
    """

    def __init__(self, pixels: Pixels, corner: tuple[float, float]) -> None:
        super().__init__()
        self._pixels, self._corner = pixels, corner

    def draw(self, renderer: RendererBase) -> None:
        x, y = np.multiply(self._corner, self.figure.dpi)
        context = renderer.new_gc()
        renderer.draw_image(context, x, y, self._pixels)
        context.restore()


def plot_side_by_side(comparison: ImageComparison) -> tuple[Figure, int]:
    """Return the figure and its number of columns, which have equal widths.

    The ground truth is the first panel. Each panel has the whole image, and below it `comparison.zoom` enlarged.
    """
    record, panels = comparison.record, _list_panels(comparison)
    regions = (0, 0, *record.image.size), comparison.zoom
    layout = _select_layout([panel.title for panel in panels], regions)
    figure = Figure((PAGE_WIDTH, layout.figure_height))
    views = {}
    for key, raster in {repr(panel.raster): panel.raster for panel in panels}.items():
        image = Image.fromarray(decode_image(record.image.path, raster))
        views[key] = [_crop_view(image, region, layout.image_width) for region in regions]

    for index, (panel, title) in enumerate(zip(panels, layout.titles, strict=True)):
        line, column = divmod(index, layout.column_count)
        center = (column + 0.5) * PAGE_WIDTH / layout.column_count
        top = figure.get_figheight() - line * layout.cell_height - layout.title_height
        figure.text(center, top + GAP / 2, title, ha="center", va="bottom", transform=figure.dpi_scale_trans)
        for region, pixels in zip(regions, views[repr(panel.raster)], strict=True):
            height, width = np.array(pixels.shape[:2]) / DPI
            bounds = Bbox.from_bounds(center - width / 2, top - height, width, height)
            figure.add_artist(_PixelArtist(pixels, (bounds.x0, bounds.y0)))
            frames = [_BoxGroup("", "white", np.array([comparison.zoom]))] if region != comparison.zoom else []
            _draw_boxes(figure, bounds, region, [*frames, *panel.groups], record.boxes)
            top -= height + GAP / 2
        _draw_legend(figure, center, top - LINE_HEIGHT / 2, PAGE_WIDTH / layout.column_count, panel.groups)
    return figure, layout.column_count


def _list_panels(comparison: ImageComparison) -> list[_Panel]:
    record, first_row = comparison.record, next(iter(comparison.rows.values()))
    groups = [_BoxGroup("Objects", GROUND_TRUTH_COLOR, record.boxes)]
    if len(record.ignored_regions):
        groups.insert(0, _BoxGroup("Ignored", IGNORED_COLOR, record.ignored_regions))
    panels = [_Panel("Ground truth", first_row.raster, groups)]
    for name, row in comparison.rows.items():
        groups = [
            _BoxGroup("TP", FOUND_COLOR, row.true_positives),
            _BoxGroup("FN", MISSED_COLOR, row.false_negatives),
            _BoxGroup("FP", FALSE_COLOR, row.false_positives),
        ]
        panels.append(_Panel(name, row.raster, groups))
    return panels


def _select_layout(titles: Sequence[str], regions: Sequence[Region]) -> _Layout:
    """Return the layout with the fewest empty cells among those that fit a page, or else the lowest one."""
    aspects, layouts = [(y2 - y1) / (x2 - x1) for x1, y1, x2, y2 in regions], []
    for column_count in (count for count in COLUMN_COUNTS if count <= len(titles)):
        width = PAGE_WIDTH / column_count - GAP
        wrapped_titles = [wrap_to_width(title, width) for title in titles]
        title_height = GAP + LINE_HEIGHT * max(title.count("\n") + 1 for title in wrapped_titles)
        width *= min(1, MAX_PANEL_ASPECT / aspects[0])
        cell_height = title_height + width * sum(aspects) + 2 * GAP + LINE_HEIGHT
        height = cell_height * math.ceil(len(titles) / column_count)
        layouts.append(_Layout(column_count, wrapped_titles, width, title_height, cell_height, height))
    return min(layouts, key=lambda item: (max(item.figure_height, PAGE_HEIGHT), -len(titles) % item.column_count))


def _crop_view(image: Image.Image, region: Region, width: float) -> Pixels:
    """Return `region` of `image`, `width` inches wide, in the form that `_PixelArtist` takes."""
    x1, y1, x2, y2 = region
    size = max(1, round(DPI * width)), max(1, round(DPI * width * (y2 - y1) / (x2 - x1)))
    view = image.resize(size, Image.Resampling.BICUBIC, box=region, reducing_gap=2)
    return np.asarray(view.convert("RGBA"))[::-1].copy()


def _draw_boxes(figure: Figure, bounds: Bbox, region: Region, groups: Sequence[_BoxGroup], objects: Boxes) -> None:
    """Draw `groups` on the view of `region` that is at `bounds`, in inches. Larger `objects` get wider lines."""
    scale = np.array([bounds.width / (region[2] - region[0]), bounds.height / (region[3] - region[1])])
    median_side = 72 * scale[0] * np.median(objects[:, 2:] - objects[:, :2]) if len(objects) else np.inf
    line_width = float(np.clip(median_side / 10, *LINE_WIDTHS))
    colors = np.repeat([group.color for group in groups], [len(group.boxes) for group in groups])
    boxes = np.concatenate([group.boxes for group in groups])
    is_visible = ((boxes[:, 2:] > region[:2]) & (boxes[:, :2] < region[2:])).all(axis=1)
    corners = (boxes[is_visible].reshape(-1, 2, 2) - region[:2]) * scale * (1, -1) + (bounds.x0, bounds.y1)
    # The lines are outside the box, where they cover no small object.
    offset = (line_width / 2 + BORDER_WIDTH) / 72
    half_sides = np.maximum(np.ptp(corners, axis=1), MIN_BOX_SIDE / 72) / 2 + offset
    vertices = corners.mean(axis=1)[:, None] + half_sides[:, None] * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
    # At the edge of the view, a line moves inward.
    vertices = vertices.clip(np.add(bounds.min, offset), np.add(bounds.max, -offset))
    # The black border shows on bright ground. All borders come first, so that none hides a line in a crowd.
    for edge_colors, width in (("black", line_width + 2 * BORDER_WIDTH), (colors[is_visible].tolist(), line_width)):
        outlines = PolyCollection(vertices, facecolors="none", edgecolors=edge_colors, linewidths=width, snap=False)
        outlines.set_transform(figure.dpi_scale_trans)
        figure.add_artist(outlines)


def _draw_legend(figure: Figure, center: float, y: float, width: float, groups: Sequence[_BoxGroup]) -> None:
    """Draw the color, label and box count of each group in one line that is `width` inches wide."""
    entry_width, transform = min(width / len(groups), 0.75), figure.dpi_scale_trans
    lefts = center + GAP + entry_width * (np.arange(len(groups)) - len(groups) / 2)
    squares = SWATCH_SIDE * np.array([(0, -0.5), (1, -0.5), (1, 0.5), (0, 0.5)])
    swatches = PolyCollection([squares + np.array((left, y)) for left in lefts], edgecolors="black", linewidths=0.3)
    swatches.set(facecolor=[group.color for group in groups], transform=transform)
    figure.add_artist(swatches)
    for left, group in zip(lefts, groups, strict=True):
        text = f"{group.label} {len(group.boxes)}"
        figure.text(left + 1.4 * SWATCH_SIDE, y, text, va="center_baseline", size=6, transform=transform)
