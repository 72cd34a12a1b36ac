"""What follows training: the timing of a table, and its scores on the test split."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import skyablate as api
from skyablate.errors import SkyablateError
from skyablate.runs.run_directory import RunDirectory, mark_as_queued
from skyablate.runs.store import list_runs
from skyablate.studies import runner, timing
from skyablate.studies.launcher import Launcher
from skyablate.studies.manifest import manifests_in
from skyablate.studies.measurements import Measurements, select_split
from skyablate.studies.rescoring import read_rescored
from skyablate.studies.splits import SplitReader
from skyablate.studies.timing import TIMING_DIRECTORY, get_timing_path, read_timing
from skyablate.utils.progress import Reporter
from support import TINY, compose_settings, write_visdrone
from synthetic_store import ONE_SCENE, make_study, write_store


@pytest.fixture
def run(finished_run, tmp_path):
    return RunDirectory(shutil.copytree(finished_run.path.parent, tmp_path / "runs", symlinks=True) / finished_run.id)


@pytest.fixture
def timed_runs(monkeypatch):
    """Replace the timing process, and list the ids of the runs in each call."""
    calls = []

    def call_isolated(function, runs, *_, **__):
        calls.append([run.id for run in runs])
        return "CPU", [[10.0 * number, 11.0 * number] for number in range(1, len(runs) + 1)]

    monkeypatch.setattr(timing, "call_isolated", call_isolated)
    return calls


def write_table(store, seed_count):
    manifest = write_store(store, make_study(["a", "b"]), seed_count, overrides=ONE_SCENE)
    get_timing_path(store, manifest).unlink()
    for run in list_runs(store):
        run.weights.touch()
    return manifest


def test_measurements_time_all_rows_together_and_again_only_after_a_run_is_added(tmp_path, timed_runs):
    manifest = write_table(tmp_path, 2)
    result = RunDirectory(tmp_path / manifest.run_ids[-1]).result
    for is_finished, call_count in [(False, 1), (False, 1), (True, 2), (True, 2)]:
        result = result.rename(result.with_suffix(".json" if is_finished else ".hidden"))
        Measurements(tmp_path, [manifest]).run_pending(Reporter())
        assert timed_runs == [[row.runs[0] for row in manifest.rows.values()]] * call_count
    fps_by_run_id = read_timing(tmp_path, manifest).fps_by_run_id
    assert [fps_by_run_id[run_id] for run_id in manifest.run_ids] == [[10, 11], [10, 11], [20, 22], [20, 22]]
    assert read_timing(tmp_path, *select_split(tmp_path, [manifest], "test")) == read_timing(tmp_path, manifest)


def test_measurements_do_not_time_while_another_command_trains(tmp_path, timed_runs):
    measurements = Measurements(tmp_path, [write_table(tmp_path, 1)])
    with mark_as_queued(tmp_path, ["another"]):
        measurements.run_pending(Reporter())
    assert (timed_runs, measurements.is_pending()) == ([], True)


def test_run_measurements_submits_one_slurm_job_with_a_gpu_only_if_needed(tmp_path, timed_runs, monkeypatch):
    submissions = []

    def run_task(launcher, task, indices, directory):
        submissions.append((len(timed_runs), launcher.overrides[-1]))
        return [task(index) for index in indices]

    monkeypatch.setattr(Launcher, "run_task", run_task)
    monkeypatch.setattr(runner.shutil, "which", lambda name: name)
    measurements = Measurements(tmp_path, [write_table(tmp_path, 1)], "auto")
    for _ in range(2):
        assert runner.run_measurements(measurements, Launcher("submitit_slurm", [], 1), Reporter()) == {}
    assert (submissions, len(timed_runs)) == ([(0, "hydra.launcher.gpus_per_node=1")], 1)


@pytest.mark.slow
def test_report_command_times_an_untimed_store_and_scores_test_at_the_val_threshold(skyablate, run):
    store, result_bytes = run.path.parent, run.result.read_bytes()
    (manifest,) = manifests_in(store)
    assert read_timing(store, manifest)  # from training
    shutil.rmtree(store / TIMING_DIRECTORY)
    run.write_settings(run.read_settings().model_copy(update={"logger": {}}))
    result = skyablate("report", "--split", "test", "--store", store)
    assert result.status == 0, result.err
    assert run.result.read_bytes() == result_bytes
    assert [path.name for path in (store / "reports").glob("*/")] == [f"{manifest.key}.test"]
    assert "No bootstrap" not in result.out

    confidence = run.read_result()["confidence"]
    expected = json.loads(skyablate("eval", run.path, "split=test", "--json").out)
    assert expected["confidence"] == confidence
    rescored = read_rescored(store, run.id, "test").result
    assert (rescored["confidence"], rescored["images"]) == (confidence, {"train": 8, "test": 3})
    with (store / "reports" / f"{manifest.key}.test" / "table.csv").open(encoding="utf-8-sig") as file:
        means = {line["measure"]: float(line["mean"]) for line in csv.DictReader(file) if line["mean"]}
    for metric in ("map50", "miss_rate", "false_detection_rate"):
        assert means[metric] == expected[metric]
    assert min(rounds := read_timing(store, manifest).fps_by_run_id[run.id]) <= means["fps"] <= max(rounds)


@pytest.mark.slow
def test_train_with_split_test_scores_the_val_run_once_per_test_split(skyablate, run):
    store, checkpoint_time = run.path.parent, run.checkpoint.stat().st_mtime_ns
    overrides = (*TINY, "epochs=3", f"store={store}", "split=test")
    result = api.train(*overrides)
    assert (result.id, result.result["split"], list_runs(store)) == (run.id, "test", [run])
    assert run.checkpoint.stat().st_mtime_ns == checkpoint_time
    repeated = skyablate("train", *overrides)
    assert ("Scoring" in repeated.err, "split test (3 images)" in " ".join(repeated.out.split())) == (False, True)
    assert api.train(*overrides, "data.scenes.test=2").result["images"]["test"] == 2


@pytest.mark.slow
def test_measurements_take_the_threshold_of_a_run_with_split_test_from_val(skyablate, run):
    """Release 0.3.1 stored such runs, with the best threshold on test."""
    store, val_result = run.path.parent, run.read_result()
    run.write_settings(run.read_settings().model_copy(update={"split": "test"}))
    run.write_result({**val_result, "split": "test", "confidence": 0.999})
    assert Measurements(store, select_split(store, manifests_in(store), "test")).run_pending(Reporter()) == {}
    assert read_rescored(store, run.id, "test").result["confidence"] == pytest.approx(val_result["confidence"], 0.01)


def write_test_split(root, shared_count):
    """Write VisDrone data whose test split has three images, of which `shared_count` are copies from train."""
    write_visdrone(root, train=4, val=3)
    directory = (root / "VisDrone2019-DET-val").rename(root / "VisDrone2019-DET-test-dev")
    for index in range(shared_count):
        shutil.copy(root / f"VisDrone2019-DET-train/images/train_{index}.png", directory / f"images/val_{index}.png")
    return compose_settings("data=visdrone", f"data.root={root}")


def test_split_reader_omits_trained_images_and_refuses_a_mostly_shared_split(tmp_path):
    scored = SplitReader().read_scored_split(write_test_split(tmp_path / "one", 1), "test")
    assert ([record.name for record in scored.split.records], scored.excluded_count) == (["val_1", "val_2"], 1)
    with pytest.raises(SkyablateError, match="2 of the 3 test images are also in train"):
        SplitReader().read_scored_split(write_test_split(tmp_path / "two", 2), "test")


def test_split_reader_refuses_a_split_without_labels(tmp_path):
    settings = write_test_split(tmp_path, 0)
    directory = Path(tmp_path, "VisDrone2019-DET-test-dev").rename(tmp_path / "VisDrone2019-DET-test-challenge")
    shutil.rmtree(directory / "annotations")
    with pytest.raises(SkyablateError, match=r"the challenge split of .* has no labels"):
        SplitReader().read_scored_split(settings, "challenge")
