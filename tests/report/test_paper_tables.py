"""The main table as papers print it: tick columns, best values, chosen columns and the caption."""

from dataclasses import replace

import pytest

from skyablate.analysis.summary import summarise
from skyablate.errors import SkyablateError
from skyablate.report.caption import format_caption
from skyablate.report.document import TICK
from skyablate.report.tables.columns import iter_device_notes
from skyablate.report.tables.results import build_main_tables
from skyablate.report.writers.latex import _escape_text
from skyablate.studies.study import load_studies
from synthetic_store import ONE_SCENE, make_study, write_store


def summarize_study(store, study, **options):
    return summarise(store, write_store(store, study, 1, overrides=ONE_SCENE, **options))


def read_ticks(summary):
    columns = build_main_tables(summary)[0].columns
    ticks = (column for column in columns if column.kind == "tick")
    return {column.heading: [int(cell.text == TICK) for cell in column.cells] for column in ticks}


def test_tick_columns_are_derived_from_overrides_and_presets(tmp_path):
    rows = {
        "base": ["neck=pan"],
        "a": ["neck=aff", "optimizer.lr=0.1"],
        "b": ["head=decoupled", "attention=se", "placement=neck_outputs"],
        "c": ["model=lsa_yolo"],
    }
    ticks = read_ticks(summarize_study(tmp_path, make_study(rows)))
    assert ticks == {"AFF": [0, 1, 0, 1], "Decoupled head + SE": [0, 0, 1, 0]}


@pytest.mark.slow
def test_tick_columns_of_a_builtin_ablation_have_the_names_of_its_paper(tmp_path):
    assert read_ticks(summarize_study(tmp_path, *load_studies(["cspbia_ablation"]))) == {
        "SPP": [1, 0, 1, 1, 1],
        "BiFPN": [1, 1, 0, 1, 1],
        "CBAM": [1, 1, 1, 0, 1],
        "Decoupled head": [1, 1, 1, 1, 0],
    }


def test_main_table_has_the_chosen_columns_and_marks_the_best_values(tmp_path):
    values = {"recall": [0.5, 0.7001, 0.7002], "miss_rate": [0.1, 0.3, 0.2], "f1": [0.4] * 3, "gflops": [3, 2, 4]}
    results = {name: {key: values[key][index] for key in values} for index, name in enumerate("abc")}
    study = make_study("abc", columns=[*values, "ap50_per_class"])
    summary = summarize_study(tmp_path, study, results=results)
    table, differences = build_main_tables(summary)
    best = {column.heading: [int(cell.is_best) for cell in column.cells] for column in table.columns[2:6]}
    assert best == {"Recall": [0, 1, 1], "Miss": [1, 0, 0], "F1": [0, 0, 0], "GFLOPs": [0, 1, 0]}
    assert tuple(column.heading for column in table.columns[6:]) == summary.classes
    assert "Δ mAP50" in [column.heading for column in differences.columns]


def test_format_caption_states_the_conditions_without_overrides(tmp_path):
    study = make_study("ab", overrides=["model=yolov5n", "epochs=5", "augment=light"])
    caption = format_caption(summarize_study(tmp_path, study, departures=["epochs=5, not 200"]))
    for expected in ("demo val split", "5 epochs (demo budget)", "1 seed", "YOLOv5n"):
        assert expected in caption.text
    assert "augment light" in caption.details
    assert "=" not in (caption.text + caption.details).replace(" = ", "")


def test_notes_and_caption_fit_an_nms_free_model_with_a_short_schedule(tmp_path):
    summary = summarize_study(tmp_path, make_study("a", overrides=["model=yolo26n", "epochs=5"]))
    assert "without NMS" in next(iter_device_notes(summary, "FPS"))
    summary = replace(summary, conditions=replace(summary.conditions, budget=("paper",)))
    assert "for 5 epochs, input" in format_caption(summary).text


def test_escape_text_opens_a_single_quote_and_keeps_apostrophes():
    assert _escape_text("'A b' and ('C') in the row's '90s") == "`A b' and (`C') in the row's '90s"


@pytest.mark.parametrize("fields", [{"columns": ["mAP"]}, {"columns": []}, {"components": {"SE": "se"}}])
def test_study_rejects_invalid_table_keys(fields):
    with pytest.raises(SkyablateError, match=next(iter(fields))):
        make_study("ab", **fields)
