from dataclasses import replace

import numpy as np
import pytest

from report_cases import BETTER_ROW, FOUR_SCENES, SPECIAL_NAMES
from skyablate.analysis.diagnostics import diagnose
from skyablate.analysis.summary import summarise
from skyablate.report.plots.charts import (
    plot_accuracy_by_cost,
    plot_accuracy_by_resolution,
    plot_accuracy_curves,
    plot_confusion_matrix,
    plot_loss_curves,
    plot_seed_forest,
)
from skyablate.report.plots.style import use_report_style
from skyablate.report.tables.factorial import build_factorial_tables
from synthetic_store import make_study, write_store


@pytest.fixture(scope="module")
def summary(edge_case_study):
    return summarise(edge_case_study.store, edge_case_study.manifest)


@pytest.fixture(scope="module")
def resolution_summary(tmp_path_factory):
    """Two models at two resolutions."""
    scores = {("n", 640): 0.30, ("n", 1024): 0.40, ("s", 640): 0.35, ("s", 1024): 0.55}
    rows = {f"{scale} at {size}": [f"scale={scale}", f"resolution={size}"] for scale, size in scores}
    results = {name: {"map50": score} for name, score in zip(rows, scores.values(), strict=True)}
    store = tmp_path_factory.mktemp("resolutions")
    return summarise(store, write_store(store, make_study(rows), 1, results=results, overrides=FOUR_SCENES))


def test_seed_forest_draws_the_interval_at_the_y_of_its_row(summary):
    (axes,) = plot_seed_forest(summary).axes
    index = [label.get_text() for label in axes.get_yticklabels()].index(BETTER_ROW)
    (interval,) = (line.get_xdata() for line in axes.lines if list(line.get_ydata()) == [index, index])
    assert interval == pytest.approx(100 * np.array(summary.rows[1].differences["map50"].interval))


def test_resolution_plot_has_one_line_per_model(resolution_summary, summary):
    figure = plot_accuracy_by_resolution(resolution_summary)
    assert [text.get_text() for text in figure.legends[0].texts] == ["n", "s"]
    assert figure.axes[0].lines[1].get_xydata() == pytest.approx(np.array([[192, 35], [307, 55]]))
    assert plot_accuracy_by_resolution(summary) is None


def test_accuracy_plot_is_omitted_for_runs_with_one_validation(tmp_path):
    manifest = write_store(tmp_path, make_study(["base"]), 1, overrides=(*FOUR_SCENES, "epochs=2"))
    summary = summarise(tmp_path, manifest)
    assert list(plot_loss_curves(summary).axes[0].lines[0].get_xdata()) == [1, 2]
    assert plot_accuracy_curves(summary) is None


def test_factorial_tables_show_effects_and_the_interaction(resolution_summary):
    effects, interaction, _ = build_factorial_tables(resolution_summary.factorial)
    assert [str(cell) for cell in effects.rows[1]] == ["scale=s", "45.0", "+10.0"]
    assert str(interaction.rows[1][2]) == "55.0 (+10.0)"


@pytest.mark.slow
def test_long_labels_stay_inside_the_figure_and_do_not_overlap(edge_case_study, summary):
    name_template = "model=yolov5l_r5 neck=awf_light attention={} placement=two_stages_and_neck loss=focal_eiou"
    rows = tuple(replace(row, name=name_template.format(index)) for index, row in enumerate(summary.rows))
    renamed_summary = replace(summary, rows=rows)
    row_diagnostics = replace(
        diagnose(edge_case_study.store, edge_case_study.manifest, summary).rows["base"], classes=tuple(SPECIAL_NAMES)
    )
    with use_report_style():
        scatter = plot_accuracy_by_cost(renamed_summary, renamed_summary.rows, "gflops", "GFLOPs")
        forest, matrix = plot_seed_forest(renamed_summary), plot_confusion_matrix(name_template, row_diagnostics)
        for figure in (scatter, forest, matrix):
            figure.draw_without_rendering()
            texts = figure.legends[0].texts if figure.legends else figure.axes[0].get_yticklabels()
            boxes = [text.get_window_extent() for text in texts]
            assert len({text.get_text() for text in texts}) == len(texts) > 5
            assert all(box.count_overlaps(boxes) == 1 for box in boxes)
            assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)
            assert figure.axes[0].bbox.width > 0.35 * figure.bbox.width
