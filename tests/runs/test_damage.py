import json
import os
import shutil

import pytest

from skyablate.runs.damage import find_damage, repair_run
from skyablate.runs.run_directory import RunDirectory
from support import TINY

pytestmark = pytest.mark.slow


@pytest.fixture
def run(finished_run, tmp_path):
    return RunDirectory(shutil.copytree(finished_run.path, tmp_path / finished_run.id))


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def remove_score(path):
    path.write_text(json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != "map50"}))


@pytest.mark.parametrize(
    ("name", "damage", "stays_finished"),
    [
        ("weights.safetensors", os.unlink, False),
        ("weights.safetensors", truncate_file, False),
        ("result.json", truncate_file, False),
        ("result.json", remove_score, False),
        ("detections.npz", truncate_file, False),
        ("config.yaml", truncate_file, True),
        ("provenance.json", truncate_file, True),
    ],
)
def test_damage_is_named_and_repaired(skyablate, run, finished_run, name, damage, stays_finished):
    assert find_damage(run) is None
    damage(run.path / name)
    assert name in json.loads(skyablate("runs", "--store", run.path.parent, "--json").out)[0]["cause"]
    (message,) = repair_run(run, finished_run.read_settings())
    assert name in message
    assert (run.is_finished, run.checkpoint.is_file()) == (stays_finished, True)
    assert (run.read_settings(), run.read_provenance()) == (
        finished_run.read_settings(),
        finished_run.read_provenance(),
    )


@pytest.mark.parametrize("name", ["weights.safetensors", "config.yaml"])
def test_commands_name_file_that_the_model_needs(skyablate, run, name):
    truncate_file(run.path / name)
    for command in (["eval", run.path], ["train", *TINY, f"weights={run.path}"]):
        result = skyablate(*command)
        assert (result.status, f"{name} is damaged" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["weights.safetensors"], "Resuming after epoch 3"), (["result.json", "last.ckpt"], "weights.safetensors again")],
)
def test_repeated_command_restores_run_without_training(skyablate, run, finished_run, names, expected):
    for name in names:
        truncate_file(run.path / name)
    result = skyablate("train", *TINY, "epochs=3", f"store={run.path.parent}")
    assert (result.status, expected in result.err) == (0, True), result.err
    assert run.weights.read_bytes() == finished_run.weights.read_bytes()
    for key in ("map50", "train_seconds", "train_samples"):
        assert run.read_result()[key] == finished_run.read_result()[key]
