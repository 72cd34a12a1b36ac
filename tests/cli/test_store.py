import json

import pytest

from skyablate.errors import SkyablateError
from skyablate.runs.run_directory import RunDirectory
from skyablate.runs.store import find_best_run
from support import compose_settings


def write_runs(store, **runs):
    """Write a finished run for each name=(data, split, map50), in that order. All data but `demo` are VisDrone's."""
    for name, (data, split, map50) in runs.items():
        run = RunDirectory(store / name)
        run.write_settings(compose_settings(*([] if data == "demo" else ["data=visdrone", f"data.root=/{data}"])))
        run.write_result({"split": split, "map50": map50, "inputs": {"scored": f"{data} {split}"}})


def test_find_best_run_compares_only_finished_runs_on_val(tmp_path):
    write_runs(tmp_path, winner=("a", "val", 0.5), loser=("a", "val", 0.2), unfinished=("a", "val", 0.9))
    write_runs(tmp_path, damaged=("a", "val", 0.9), no_score=("a", "val", None), demo=("demo", "val", 0.9))
    write_runs(tmp_path, on_train=("a", "train", 0.9), on_test=("a", "test", 0.9))
    (tmp_path / "unfinished" / "result.json").unlink()
    (tmp_path / "damaged" / "result.json").write_text("{")
    assert find_best_run(tmp_path).id == "winner"


@pytest.mark.parametrize("data", ["a", "demo"])
def test_find_best_run_names_the_choices_after_a_run_on_other_data(tmp_path, data):
    write_runs(tmp_path, winner=(data, "val", 0.5), loser=(data, "val", 0.2), toy=("b", "val", 0.9))
    with pytest.raises(SkyablateError, match=r"(?s)ambiguous.*toy \(.*data.root=/b\), with val mAP50 90.0") as error:
        find_best_run(tmp_path)
    assert ("winner" in str(error.value), "loser" in str(error.value)) == (True, False)


def test_find_best_run_never_selects_on_test(tmp_path):
    write_runs(tmp_path, on_test=("a", "test", 0.9))
    with pytest.raises(SkyablateError, match="has been scored on val"):
        find_best_run(tmp_path)


def test_eval_best_fails_for_empty_store(skyablate, tmp_path):
    result = skyablate("eval", "best", "--store", tmp_path)
    assert (result.status, f"no run in {tmp_path} has finished" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("overrides", "label"),
    [
        ("model=lsa_yolo", "lsa_yolo at 640"),
        ("model=lsa_yolo attention=none", "lsa_yolo attention=none at 640"),
        ("attention=cbam placement=two_stages", "yolov5s attention=cbam placement=two_stages at 640"),
    ],
)
def test_runs_label_shows_preset_and_differing_options(skyablate, tmp_path, overrides, label):
    RunDirectory(tmp_path / "id").write_settings(compose_settings("budget=paper", *overrides.split()))
    (summary,) = json.loads(skyablate("runs", "--store", tmp_path, "--json").out)
    assert summary["label"] == label
