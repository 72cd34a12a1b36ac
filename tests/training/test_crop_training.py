"""Whole runs on crops: by steps, by time, and with objects of very different sizes."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from faulty_parts import write_faulty_option
from rectangle_dataset import write_rectangle_dataset
from skyablate.runs.store import list_runs
from skyablate.training.progress import TimeBudgetCallback

SKY = ("model=sky_n", "backbone.pretrained=false", "validations=1", "wandb.mode=disabled", "device=cpu")


def generate_scenes(count, rng):
    """One object of 400 px, which is class 2, and ten of 8 px, which are class 0."""
    for x, y in rng.integers(10, 70, size=(count, 2)).tolist():
        small = [(int(rng.integers(490, 560)), 20 + 45 * index, 8, 8, 0) for index in range(10)]
        yield (576, 480), [(x, y, 400, 400, 2), *small]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rng = np.random.default_rng(0)
    root = write_rectangle_dataset(
        tmp_path_factory.mktemp("set"), train=generate_scenes(8, rng), val=generate_scenes(3, rng)
    )
    return "data=visdrone", f"data.root={root}"


@pytest.mark.slow
def test_crop_training_detects_objects_of_8_and_400_pixels(skyablate, data, tmp_path):
    overrides = ("epochs=1", "steps_per_epoch=130", "crops.rarity=1")
    cli_result = skyablate("train", *SKY, *data, *overrides, "budget.narrow=0.5", f"store={tmp_path}")
    assert cli_result.status == 0, cli_result.err
    result = list_runs(tmp_path)[0].read_result()
    small, _, large, *_ = result["ap50_per_class"]
    assert small > 0.7
    assert large > 0.7
    # A box over the whole image would pass at IoU 0.5, and score 0.2 here.
    assert result["ap50_95_per_class"][2] > 0.3
    assert result["gflops_input"] == result["scored_input"] == result["latency"]["input"] == "576x480"


@pytest.mark.slow
def test_crop_training_resumes_a_killed_run_to_identical_weights(skyablate, data, tmp_path):
    conf = write_faulty_option(tmp_path / "conf", "killed", "SIGKILL", step=5, unless_exists=tmp_path / "killed")
    command = ["train", *SKY, *data, "budget=quick", "epochs=2", "steps_per_epoch=3", "crops.side=64"]
    command += ["resolution=128", "attention=killed", "--config-dir", conf]
    assert skyablate(*command, f"store={tmp_path / 'a'}").status == 1
    assert "Resuming after epoch 1" in skyablate(*command, f"store={tmp_path / 'a'}").err
    skyablate(*command, f"store={tmp_path / 'b'}")
    (a,), (b,) = list_runs(tmp_path / "a"), list_runs(tmp_path / "b")
    assert a.weights.read_bytes() == b.weights.read_bytes()


@pytest.mark.parametrize(("crops", "expected_batch_count"), [("small", 8), ("dense", 10)])
@pytest.mark.slow
def test_freeze_batch_norm_callback_stops_the_statistics_for_the_last_fraction(
    skyablate, data, tmp_path, crops, expected_batch_count
):
    overrides = ["epochs=2", "steps_per_epoch=5", "crops.side=64", "resolution=128"]
    assert skyablate("train", *SKY, *data, *overrides, f"crops={crops}", f"store={tmp_path}").status == 0
    state = torch.load(list_runs(tmp_path)[0].checkpoint, weights_only=True)["state_dict"]
    counts = {int(value) for name, value in state.items() if re.fullmatch(r"detector\..*num_batches_tracked", name)}
    assert counts == {expected_batch_count}


@pytest.mark.slow
def test_time_budget_is_shared_by_ranks_and_not_exceeded_after_a_resume(skyablate, data, tmp_path):
    command = ["train", *SKY, *data, "minutes=0.01", "crops.side=64", "resolution=128", "devices=2"]
    assert skyablate(*command, f"store={tmp_path}").status == 0
    (run,) = list_runs(tmp_path)
    first, time_budget = (
        run.read_result(),
        torch.load(run.checkpoint, weights_only=True)["callbacks"]["TimeBudgetCallback"],
    )
    assert first["train_samples"] == 2 * time_budget["steps"]
    assert time_budget["spent"] + time_budget["step_seconds"] > 0.6

    run.result.unlink()
    assert skyablate(*command, f"store={tmp_path}").status == 0
    assert run.read_result()["train_samples"] == first["train_samples"]


def test_time_budget_divides_the_time_among_epochs_and_excludes_pauses(monkeypatch):
    now = SimpleNamespace(seconds=0)
    monkeypatch.setattr("skyablate.training.progress.time", SimpleNamespace(perf_counter=lambda: now.seconds))
    trainer, state, steps = SimpleNamespace(strategy=SimpleNamespace(broadcast=lambda value: value)), None, []
    trainer.is_last_batch = trainer.should_stop = False
    for trainer.current_epoch in range(4):
        time_budget = TimeBudgetCallback(4, 1, total_seconds=100)
        if state:
            time_budget.load_state_dict(state)
        now.seconds += 1000
        time_budget.on_train_epoch_start(trainer, None)
        while not time_budget.is_epoch_complete:
            now.seconds += 3 + 50
            time_budget.advance(trainer, setup_seconds=50)
        time_budget.on_train_epoch_end(trainer, None)
        state = time_budget.state_dict()
        steps.append((time_budget.step, trainer.should_stop))
    assert steps == [(8, False), (16, False), (25, False), (33, True)]
