"""Values recorded with release 0.3.1 that no refactoring may change: run ids, initial weights and resumable runs."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch

from skyablate.builders import build_detector
from skyablate.runs.run_directory import RunDirectory
from skyablate.runs.run_id import compute_run_id
from support import compose_settings

FIXTURES = Path(__file__).parents[1] / "fixtures"
PINS = json.loads((FIXTURES / "pins_0_3_1.json").read_text())
INTERRUPTED = FIXTURES / "interrupted_0_3_1"
INTERRUPTED_RUNS = json.loads((INTERRUPTED / "expected.json").read_text())
UPGRADE_OVERRIDES = ["anchors=coverage"]  # as the changelog gives them
PRESET_UPGRADES = {"model=lsa_yolo": ("attention.average=logits", "loss=focal_eiou_unnormalized")}
DATA_DIGESTS = {"train": "a", "scored": "b"}


def compute_checksums(detector):
    """By part, a position-weighted sum of the state. A hash would depend on the CPU's rounding."""
    checksums = {}
    for part, module in detector.named_children():
        if state := module.state_dict():
            values = torch.cat([tensor.double().flatten() for _, tensor in sorted(state.items())])
            checksums[part] = (values @ torch.arange(len(values), dtype=torch.float64).cos()).item()
    return checksums


def read_curves(run):
    return list(csv.DictReader(run.curves.read_text().splitlines()))


@pytest.mark.parametrize("overrides", PINS)
def test_run_id_and_initial_weights_are_unchanged(overrides):
    settings = compose_settings(*overrides.split(), *UPGRADE_OVERRIDES, *PRESET_UPGRADES.get(overrides.split()[0], ()))
    assert compute_run_id(settings, DATA_DIGESTS) == PINS[overrides]["id"]
    assert compute_checksums(build_detector(settings, 10)) == pytest.approx(PINS[overrides]["checksums"], abs=1e-3)


def resume_fixture(skyablate, store, name):
    """Resume a run that was terminated after epoch 2 of 4, and check that its history is intact."""
    expected = INTERRUPTED_RUNS[name]
    run = RunDirectory(shutil.copytree(INTERRUPTED / "store", store) / expected["id"])
    history = read_curves(run)[:2]
    result = skyablate(
        "train", *expected["overrides"], *UPGRADE_OVERRIDES, f"data.root={INTERRUPTED / 'data'}", f"store={store}"
    )
    assert result.status == 0, result.err
    assert "Resuming after epoch 2" in result.err
    rows = read_curves(run)
    assert [{key: row[key] for key in history[0]} for row in rows[:2]] == history
    assert run.read_result()["provenance"][0]["versions"]["skyablate"] == "0.3.1"
    return run, rows


@pytest.mark.parametrize("worker_count", [0, 1])
@pytest.mark.slow
def test_interrupted_run_resumes_to_the_uninterrupted_losses(skyablate, tmp_path, monkeypatch, worker_count):
    expected = INTERRUPTED_RUNS["steps"]
    monkeypatch.setitem(expected, "overrides", [*expected["overrides"], f"workers={worker_count}"])
    _, rows = resume_fixture(skyablate, tmp_path / "store", "steps")
    assert [float(row["box_loss"]) for row in rows] == pytest.approx(expected["uninterrupted_box_losses"], rel=1e-3)


@pytest.mark.slow
def test_interrupted_run_with_time_budget_trains_only_for_the_remaining_time(skyablate, tmp_path):
    run, rows = resume_fixture(skyablate, tmp_path / "store", "minutes")
    checkpoint = torch.load(INTERRUPTED / "store" / run.id / "last.ckpt", weights_only=True)
    total_steps = torch.load(run.checkpoint, weights_only=True)["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    assert len(rows) > 2
    assert run.read_result()["train_samples"] == 2 * total_steps["total"]["completed"]
    assert total_steps["total"]["completed"] > checkpoint["callbacks"]["Clock"]["steps"]
