"""Precision-recall curves by class, detections side by side, and the label distribution."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import rasterio
from PIL import Image, ImageColor
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from report_cases import FOUR_SCENES, ROW_NAMES, SPECIAL_NAMES
from scoring_cases import generate_dense_split, make_record, make_split
from skyablate.analysis.diagnostics import ClassCurves, diagnose
from skyablate.analysis.image_comparison import ImageComparison, ImageMatches
from skyablate.analysis.summary import summarise
from skyablate.config.schema import RasterSettings
from skyablate.data.images import describe_images
from skyablate.data.label_distribution import compute_label_distribution, select_frequent_classes
from skyablate.metrics.box_table import BoxTable
from skyablate.metrics.coco import compute_class_precision, to_coco_json
from skyablate.report.plots import side_by_side, style
from skyablate.report.plots.class_curves import plot_class_panels, plot_row_curves
from skyablate.report.plots.label_distribution import plot_label_distribution
from skyablate.report.plots.saving import save_figure
from synthetic_store import make_study, write_store

NO_BOXES, DEFAULT_RASTER = np.zeros((0, 4)), RasterSettings()


@pytest.fixture(autouse=True)
def report_style():
    with style.use_report_style():
        yield


@pytest.mark.parametrize("seed", range(3))
def test_compute_class_precision_equals_pycocotools(seed):
    split, detections = generate_dense_split(seed)
    coco = COCO()
    coco.dataset, results = to_coco_json(split, detections)
    coco.createIndex()
    evaluator = COCOeval(coco, coco.loadRes(results), "bbox")
    evaluator.params.maxDets = [500]
    evaluator.evaluate()
    evaluator.accumulate()
    expected = evaluator.eval["precision"][0, :, :, 0, 0].T
    tables = BoxTable.from_ground_truth(split), BoxTable.from_detections(split, detections).select_top_per_image(500)
    assert expected.max() > 0
    assert compute_class_precision(split, *tables) == pytest.approx(expected, abs=1e-12)


def test_class_curves_have_the_areas_of_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr("skyablate.analysis.diagnostics.MAX_CURVE_CLASSES", 2)
    manifest = write_store(tmp_path, make_study(["base"]), 2, overrides=(*FOUR_SCENES, "scoring.max_detections=20"))
    summary = summarise(tmp_path, manifest)
    curves = diagnose(tmp_path, manifest, summary).rows["base"].class_curves
    results = [run.read_result() for run in summary.baseline.runs.values()]
    ap50 = dict(zip(results[0]["classes"], np.mean([run["ap50_per_class"] for run in results], axis=0), strict=True))
    expected = {name: ap50[name] for name in curves.by_class} | {"all classes": summary.baseline.metrics["map50"].mean}
    assert len(expected) == 3 < curves.class_count

    figure, panels = plot_row_curves("base", curves), plot_class_panels({"base": curves}, {"base": {}})
    assert [line.get_ydata().mean() / 100 for line in figure.axes[0].lines] == pytest.approx(list(expected.values()))
    assert [text.get_text() for text in figure.texts] == [f"{name} {100 * ap:.1f}" for name, ap in expected.items()]
    assert {axes.get_title(): axes.lines[0].get_ydata().mean() / 100 for axes in panels.axes} == pytest.approx(expected)


@pytest.mark.slow
def test_class_curve_labels_do_not_overlap_with_the_most_rows_and_classes():
    curve = np.linspace(1, 0, 101)
    curves = ClassCurves({f"large construction vehicle {index}": curve for index in range(20)}, curve, 1000)
    rows = {f"model=yolo11n neck=awf_light attention={index} loss=focal_eiou": curves for index in range(16)}
    for figure in (plot_row_curves(next(iter(rows)), curves), plot_class_panels(rows, {name: {} for name in rows})):
        figure.draw_without_rendering()
        boxes = [text.get_window_extent() for text in figure.texts] + [
            axes.title.get_window_extent() for axes in figure.axes
        ]
        boxes = [box for box in boxes if box.width] + [axes.bbox for axes in figure.axes]
        assert all(box.count_overlaps(boxes) == 1 for box in boxes)
        assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)
        assert figure.get_figheight() <= style.PAGE_HEIGHT


def make_comparison(path, rows, boxes=NO_BOXES):
    """`rows` maps a name to (true positives, false negatives, false positives, raster)."""
    (image,) = describe_images([path])
    record = replace(make_record(), image=image, boxes=boxes)
    matches = {name: ImageMatches(*groups, 0, raster) for name, (*groups, raster) in rows.items()}
    return ImageComparison(record, matches, (0, 0, max(1, image.width // 3), max(1, image.height // 4)), 0)


def render_views(comparison, directory):
    """Return the pixels of each panel's whole image and enlarged strip."""
    figure, _ = side_by_side.plot_side_by_side(comparison)
    save_figure(figure, [directory / "figure.png"])
    pixels, views = np.array(Image.open(directory / "figure.png"), int), []
    for artist in (artist for artist in figure.artists if isinstance(artist, side_by_side._PixelArtist)):
        (left, bottom), (height, width, _) = (
            np.rint(np.multiply(artist._corner, style.DPI)).astype(int),
            artist._pixels.shape,
        )
        views.append(pixels[len(pixels) - bottom - height : len(pixels) - bottom, left : left + width])
    return views[::2], views[1::2]


def get_color_bounds(pixels, color):
    coordinates = np.argwhere(np.abs(pixels - ImageColor.getrgb(color)).max(axis=2) < 30)[:, ::-1]
    return [*coordinates.min(axis=0), *coordinates.max(axis=0)] if len(coordinates) else None


@pytest.mark.parametrize("ground", ["white", "black", side_by_side.MISSED_COLOR])
def test_side_by_side_outlines_a_tiny_box_visibly_on_any_ground(tmp_path, ground):
    Image.new("RGB", (1376, 688), ground).save(tmp_path / "image.png")  # twice the size of a panel
    tiny, corner = np.array([[200.0, 80, 204, 84]]), np.array([[1276.0, 588, 1376, 688]])
    rows = {"a": (NO_BOXES, tiny, NO_BOXES, DEFAULT_RASTER), "b": (tiny, NO_BOXES, corner, DEFAULT_RASTER)}
    (truth, first, second), strips = render_views(make_comparison(tmp_path / "image.png", rows, tiny), tmp_path)

    assert get_color_bounds(truth, side_by_side.GROUND_TRUTH_COLOR) == pytest.approx([100, 40, 102, 42], abs=5)
    assert get_color_bounds(second, side_by_side.FOUND_COLOR) == pytest.approx([100, 40, 102, 42], abs=5)
    assert get_color_bounds(strips[2], side_by_side.FOUND_COLOR) == pytest.approx([300, 120, 306, 126], abs=5)
    assert get_color_bounds(second, side_by_side.FALSE_COLOR) == pytest.approx([638, 294, 687, 343], abs=5)
    assert (
        get_color_bounds(first, side_by_side.FOUND_COLOR) is get_color_bounds(first, side_by_side.FALSE_COLOR) is None
    )
    assert np.ptp(first[30:52, 90:112].mean(axis=2)) > 100
    assert tuple(first[41, 101]) == ImageColor.getrgb(ground)  # the object itself is not covered


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_side_by_side_shows_each_row_with_the_bands_of_its_run(tmp_path):
    with rasterio.open(
        tmp_path / "bands.tif", "w", "GTiff", 40, 30, 4, dtype="uint8", photometric="MINISBLACK"
    ) as file:
        file.write(np.broadcast_to(np.uint8([10, 70, 130, 190])[:, None, None], (4, 30, 40)))
    rasters = {"a": RasterSettings(bands=[4, 3, 2]), "b": RasterSettings(bands=[2])}
    rows = {name: (NO_BOXES, NO_BOXES, NO_BOXES, raster) for name, raster in rasters.items()}
    views, _ = render_views(make_comparison(tmp_path / "bands.tif", rows), tmp_path)
    assert [view[300, 400].tolist() for view in views] == [[190, 130, 70], [190, 130, 70], [70, 70, 70]]


def test_diagnose_passes_the_raster_of_each_row_to_the_named_images(tmp_path):
    study = make_study({"base": [], "red": ["raster.bands=[1]", "optimizer.lr=0.1"]})
    manifest = write_store(tmp_path, study, 1, overrides=FOUR_SCENES)
    summary = summarise(tmp_path, manifest)
    name = diagnose(tmp_path, manifest, summary).rows["red"].disagreements[0].record.name
    manifest.study.images.extend([name, "absent", name])
    diagnostics = diagnose(tmp_path, manifest, summary)
    (comparison,), (error,) = diagnostics.named_images, diagnostics.image_errors
    assert [row.raster.bands for row in comparison.rows.values()] == [None, [1]]
    assert "'absent' is not an image of the scored split, val." in error


@pytest.mark.parametrize(("size", "row_count"), [((160, 90), 16), ((30, 400), 1), ((2000, 1), 3), ((1, 1), 5)])
def test_side_by_side_fits_a_page(tmp_path, size, row_count):
    Image.new("RGB", size).save(tmp_path / "image.png")
    rows = {str(index): (NO_BOXES, NO_BOXES, NO_BOXES, DEFAULT_RASTER) for index in range(row_count)}
    figure, _ = side_by_side.plot_side_by_side(make_comparison(tmp_path / "image.png", rows))
    assert figure.get_figheight() <= style.PAGE_HEIGHT
    assert {"Ground truth", *rows} <= {text.get_text() for text in figure.texts}


def test_label_distribution_counts_classes_centers_and_sizes():
    first = make_record((0, 0, 32, 32, 2), (100, 50, 33, 32, 2), (0, 0, 96, 96, 0), size=(200, 100))
    split = make_split(first, make_record(), make_record((300, 0, 100, 100, 2), (5, 5, 0, 4, 2), size=(400, 1000)))
    distribution = compute_label_distribution(split)
    assert distribution.size_counts == [2, 2, 1]
    assert distribution.centers[[0, 3]].tolist() == [[0.08, 0.16], [0.875, 0.05]]

    bars, centers, sizes = plot_label_distribution(distribution).axes
    assert [bar.get_width() for bar in bars.patches] == [1, 0, 4]
    assert centers.images[0].get_array()[int(0.05 * 48), int(0.875 * 48), 3] == 255
    assert (centers.images[0].get_array()[..., 3] > 0).sum() == 5
    assert sizes.texts[-1].get_text() == "small 40.0%, medium 40.0%, large 20.0%"


def test_label_distribution_shows_the_most_frequent_of_many_classes():
    record = make_record(*((0, 0, 9, 9, label) for label in (*range(1000), *range(500, 520))))
    split = replace(make_split(record), classes=tuple(map(str, range(1000))))
    bars = plot_label_distribution(compute_label_distribution(split)).axes[0]
    assert [label.get_text() for label in bars.get_yticklabels()] == list(map(str, range(500, 520)))
    assert "1,000 classes" in bars.get_xlabel()
    assert select_frequent_classes(np.array([7, 2, 7]), 20).tolist() == [2, 7]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdffonts"), reason="no Poppler on PATH")
def test_report_figures_have_embedded_fonts_a_paper_width_and_verbatim_names(edge_case_report):
    def read_pdf(program, path, *arguments):
        return subprocess.run([program, path, *arguments], capture_output=True, text=True, check=True).stdout

    directory = edge_case_report.directory / "pictures"
    for stem, width in (("pr_classes", 7), ("pr_row2", 3.5), ("labels", 7), ("forest", 3.5)):
        assert f" {72 * width:.0f} x " in read_pdf("pdfinfo", directory / f"{stem}.pdf")
        assert Image.open(directory / f"{stem}.png").width == 300 * width
        fonts = read_pdf("pdffonts", directory / f"{stem}.pdf").splitlines()[2:]
        assert {("TrueType" in font, font.split()[-5]) for font in fonts} == {(True, "yes")}
    text = read_pdf("pdftotext", directory / "pr_classes.pdf", "-")
    assert all(name in text for name in SPECIAL_NAMES[:4])
    assert "Ground truth" in read_pdf("pdftotext", next(directory.glob("side_by_side*.pdf")), "-")
    assert len(list(directory.glob("pr_row*.pdf"))) == len(ROW_NAMES) - 1  # one row has no run
