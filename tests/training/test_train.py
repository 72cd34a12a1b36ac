"""Whole runs: what they store, and how they fail and resume."""

import csv
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from faulty_parts import write_faulty_option
from skyablate.models.weights import read_weights
from skyablate.runs.store import list_runs
from support import TINY, write_visdrone

SMALL_VISDRONE = ("data=visdrone", "budget=demo", "resolution=427", "epochs=1", "batch_size=2")


@pytest.mark.slow
def test_train_stores_its_files_and_the_fixed_result_keys(finished_run):
    names = {path.name for path in finished_run.path.iterdir()}
    assert names >= {"config.yaml", "last.ckpt", "weights.safetensors", "train.log", "curves.csv", "detections.npz"}
    result = json.loads(finished_run.result.read_text())
    assert result["format_version"] == 1
    assert all(0 <= result[key] <= 1 for key in ("map50", "map50_95", "false_detection_rate", "miss_rate"))
    assert all(result[key] > 0 for key in ("parameters", "gflops", "fps"))
    assert result["train_images_per_s"] * result["train_seconds"] == pytest.approx(3 * 8)
    with finished_run.curves.open() as file:
        assert [row["epoch"] for row in csv.DictReader(file)] == ["1", "2", "3"]


@pytest.mark.slow
def test_train_stores_the_averaged_weights(finished_run):
    state = torch.load(finished_run.checkpoint, weights_only=True)["state_dict"]
    stored = read_weights(finished_run.weights).tensors["head.p3.weight"]
    assert torch.equal(stored, state["ema.detector.head.p3.weight"])
    assert not torch.equal(stored, state["detector.head.p3.weight"])


@pytest.mark.slow
def test_train_skips_a_finished_run_in_a_moved_store(skyablate, finished_run, tmp_path):
    moved = shutil.copytree(finished_run.path, tmp_path / finished_run.id, symlinks=True)
    before = {path: path.stat().st_mtime_ns for path in moved.iterdir()}
    cli_result = skyablate("train", *TINY, "epochs=3", f"store={tmp_path}")
    assert "1 finished, 0 to train" in cli_result.err
    assert {path: path.stat().st_mtime_ns for path in moved.iterdir()} == before


@pytest.mark.slow
def test_train_only_validates_a_run_that_was_stopped_after_its_last_epoch(skyablate, finished_run, tmp_path):
    moved = shutil.copytree(finished_run.path, tmp_path / finished_run.id, symlinks=True)
    (moved / "result.json").unlink(), (moved / "weights.safetensors").unlink()
    assert skyablate("train", *TINY, "epochs=3", f"store={tmp_path}").status == 0
    again, original = list_runs(tmp_path)[0].read_result(), finished_run.read_result()
    assert (moved / "weights.safetensors").read_bytes() == finished_run.weights.read_bytes()
    assert (again["map50"], again["train_seconds"]) == (original["map50"], original["train_seconds"])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_train_resumes_a_killed_run_to_identical_weights(skyablate, tmp_path, workers):
    conf = write_faulty_option(tmp_path / "conf", "killed", "SIGKILL", step=6, unless_exists=tmp_path / "killed")
    command = ["train", *TINY, "epochs=4", "augment.final_epochs_without_mosaic=1", "optimizer=sgd"]
    command += ["schedule.images_per_update=64", "attention=killed", "wandb.mode=disabled", "--config-dir", conf]

    killed = skyablate(*command, f"workers={workers}", f"store={tmp_path / 'a'}")
    assert killed.status == 1
    assert "SIGKILL" in killed.err
    resumed = skyablate(*command, f"workers={workers}", f"store={tmp_path / 'a'}")
    assert "Resuming after epoch 2" in resumed.err
    skyablate(*command, f"store={tmp_path / 'b'}")

    (a,), (b,) = list_runs(tmp_path / "a"), list_runs(tmp_path / "b")
    assert (a.get_state(), a.id) == ("finished", b.id)
    assert a.weights.read_bytes() == b.weights.read_bytes()


@pytest.mark.slow
def test_nan_check_stops_the_run_and_names_the_step_and_term(skyablate, tmp_path):
    conf = write_faulty_option(tmp_path / "conf", "nan", "nan", step=3)
    cli_result = skyablate("train", *TINY, "attention='nan'", f"store={tmp_path}", "--config-dir", conf)
    assert cli_result.status == 1
    assert "the box loss became nan at step 3" in cli_result.err
    (listed,) = json.loads(skyablate("runs", "--store", tmp_path, "--json").out)
    assert listed["state"] == "failed"
    assert "map50" not in listed


@pytest.mark.slow
def test_train_counts_repaired_boxes(skyablate, tmp_path):
    labels = write_visdrone(tmp_path / "set") / "VisDrone2019-DET-train" / "annotations"
    (labels / "train_0.txt").write_bytes(b"")
    (labels / "train_1.txt").write_bytes(
        b"5,5,20,0,1,4,0,0,\r\n100,80,29,16,1,4,0,0\r\n9,9,20,20,1,2,0,0\r\n9,9,20,20,1,2,0,0\r\n"
        b"1,1,9,9,0,0,0,0\r\n1,1,9,9,0,11,0,0\r\n40,40,1,2,1,1,0,0\r\n"
    )
    cli_result = skyablate("train", *SMALL_VISDRONE, f"data.root={tmp_path / 'set'}", f"store={tmp_path}")
    assert cli_result.status == 0
    assert "1 clipped to the image, 1 dropped for having no area, 1 dropped as repeats" in cli_result.err
    assert "1 of 7 training boxes are too small, or match no anchor" in cli_result.err
    assert "Official" in cli_result.out


@pytest.mark.slow
def test_train_keeps_the_runs_of_a_moved_dataset(skyablate, tmp_path):
    root, store = write_visdrone(tmp_path / "set"), tmp_path / "runs"
    skyablate("train", *SMALL_VISDRONE, f"data.root={root}", f"store={store}")
    moved = root.rename(tmp_path / "moved")
    assert "1 finished, 0 to train" in skyablate("train", *SMALL_VISDRONE, f"data.root={moved}", f"store={store}").err
    assert skyablate("eval", list_runs(store)[0].path).status == 0


@pytest.mark.slow
def test_train_starts_from_a_run_id_and_loads_the_anchors_with_the_head(skyablate, finished_run, tmp_path):
    shutil.copytree(finished_run.path, tmp_path / "12e345", symlinks=True)
    source_path = tmp_path / "12e345" / "weights.safetensors"
    weights = read_weights(finished_run.weights)
    weights.tensors["assigner.anchors"] = weights.tensors["assigner.anchors"] / 20
    save_file(weights.tensors, source_path, metadata={"classes": json.dumps(weights.classes)})
    overrides = ("optimizer.lr=0", "epochs=1", "resolution=214", "attention=se")
    cli_result = skyablate("train", *TINY, *overrides, "weights=12e345", f"store={tmp_path}")
    assert cli_result.status == 0
    assert "loaded" in cli_result.err
    (run,) = (run for run in list_runs(tmp_path) if run.id != "12e345")
    actual, source = read_weights(run.weights).tensors, weights.tensors
    assert torch.equal(actual["backbone.p4.down.conv.weight"], source["backbone.p4.down.conv.weight"])
    assert actual["assigner.anchors"].max() < 20
    assert torch.equal(actual["assigner.anchors"], source["assigner.anchors"])
