from pathlib import Path

import pytest

from skyablate.config.composer import Composer
from skyablate.runs.run_directory import RunDirectory
from skyablate.runs.run_id import get_hashed_settings
from skyablate.runs.store import list_runs
from skyablate.studies.planner import Planner
from support import compose_settings

SOURCE = "model=yolov5n attention=cbam placement=two_stages neck=aff neck.depth=1 head=anchor_free assigner=nearest"
FORMAT_1_RUN = Path(__file__).parents[1] / "fixtures" / "format_1" / "store" / "36767a876df3"


def write_run(path, settings):
    run = RunDirectory(path)
    run.write_settings(settings)
    run.weights.write_bytes((2).to_bytes(8, "little") + b"{}")
    run.write_result({"map50": 0.5})
    return run


@pytest.mark.parametrize(
    ("overrides", "expected", "dropped"),
    [
        ("", SOURCE, ""),
        ("data=visdrone epochs=3", f"{SOURCE} data=visdrone epochs=3 budget.narrow=0.25 budget.max_depth=0.33", ""),
        ("attention=se", f"{SOURCE} attention=se", "attention=cbam for se"),
        ("neck.depth=2", f"{SOURCE} neck.depth=2", "its settings of neck"),
        ("neck=pan", SOURCE.replace("aff neck.depth=1", "pan"), "fusion=aff for concat"),
        ("model=yolov5n", "model=yolov5n", "attention=cbam for none"),
    ],
)
def test_weights_bring_the_architecture_that_is_not_set(tmp_path, capsys, overrides, expected, dropped):
    run = write_run(tmp_path, compose_settings(*SOURCE.split()))
    settings = Planner(Composer()).compose_settings([f"weights={run.path}", *overrides.split()])
    expected_settings = compose_settings(*expected.split())
    assert get_hashed_settings(settings) == get_hashed_settings(expected_settings)
    assert settings.options == expected_settings.options
    message = capsys.readouterr().err.partition("drops")[2]
    assert dropped in message if dropped else not message


def test_weights_bring_option_whose_config_directory_is_gone(tmp_path):
    source = compose_settings("attention=se")
    run = write_run(tmp_path, source.model_copy(update={"options": {**source.options, "attention": "mine"}}))
    settings = Planner(Composer()).compose_settings([f"weights={run.path}"])
    assert (settings.attention, settings.options["attention"]) == (source.attention, "mine")


@pytest.mark.slow
def test_train_from_run_loads_everything_and_keeps_anchors_of_trained_head(skyablate, tmp_path):
    overrides = ["data.scenes.train=4", "data.scenes.val=2", "resolution=320", "epochs=1", "logger=none"]
    result = skyablate("train", *overrides, f"weights={FORMAT_1_RUN}", f"store={tmp_path}")
    assert result.status == 0, result.err
    stored = list_runs(tmp_path)[0].read_result()
    assert (stored["loaded_fraction"], stored["anchors"]) == (1, {"policy": "auto", "fitted": False, "inherited": True})


@pytest.mark.slow
@pytest.mark.real_data
def test_checkpoint_brings_its_preset(skyablate, real_data):
    path = next((real_data / "yolov5n").glob("*.pt"))
    settings = Planner(Composer()).compose_settings([f"weights={path}", "attention=cbam"])
    expected = compose_settings("model=yolov5n", "attention=cbam", "budget.narrow=1", "budget.max_depth=null")
    assert get_hashed_settings(settings) == get_hashed_settings(expected)
