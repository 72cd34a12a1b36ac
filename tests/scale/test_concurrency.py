"""Concurrent jobs: two commands on one store, device slots, and DDP."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from faulty_parts import write_faulty_option
from processes import Command, wait_until
from skyablate.builders import build_dataset
from skyablate.errors import SkyablateError
from skyablate.runs.job import read_split
from skyablate.runs.run_directory import RunDirectory
from skyablate.runs.store import list_runs
from skyablate.studies.launcher import acquire_device_slot
from skyablate.utils.device import require_devices, select_device
from support import TINY, compose_settings, load_epochs, write_visdrone
from wandb_files import read_wandb_runs


@pytest.mark.slow
def test_concurrent_commands_train_each_run_once_from_read_only_data(skyablate, tmp_path, monkeypatch):
    monkeypatch.setenv("SKYABLATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    root, store = write_visdrone(tmp_path / "set"), tmp_path / "runs"
    for path in root.rglob("*"):
        path.chmod(0o555)
    mtimes = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    overrides = ["-m", "data=visdrone", f"data.root={root}", "budget=demo", "epochs=1", "seed=0,1,2", f"store={store}"]

    with Command(tmp_path / "a", *overrides) as first, Command(tmp_path / "b", *overrides) as second:
        assert (first.wait_for_clean_exit(), second.wait_for_clean_exit()) == (0, 0)
    assert [run.log.read_text().count("epoch 1,") for run in list_runs(store)] == [1] * 3
    assert len(read_wandb_runs(store)) == 3
    assert {path: path.stat().st_mtime_ns for path in root.rglob("*")} == mtimes

    label = root / "VisDrone2019-DET-train" / "annotations" / "train_0.txt"
    label.chmod(0o644)
    label.write_text(label.read_text().replace("60,50", "61,50"))
    assert "0 finished, 3 to train" in skyablate("train", *overrides, "--dry-run").err


@pytest.mark.slow
def test_sweep_defers_locked_run_and_does_not_retrain_it(skyablate, finished_run, tmp_path):
    locked_run = RunDirectory(tmp_path / finished_run.id)
    locked_run.write_settings(finished_run.read_settings())

    def finish_locked_run_last():
        with locked_run.get_lock():
            wait_until(lambda: list(tmp_path.glob("*/result.json")))
            shutil.copy(finished_run.result, locked_run.result)

    with ThreadPoolExecutor() as executor:
        future = executor.submit(finish_locked_run_last)
        wait_until(lambda: locked_run.get_state() == "running")
        result = skyablate("train", "-m", *TINY, "epochs=3", "seed=0,1", f"store={tmp_path}")
    future.result()
    assert result.status == 0
    assert "Waiting for another process" in result.err
    assert not locked_run.log.exists()


def test_acquire_device_slot_is_exclusive_and_reuses_released_slot(tmp_path):
    with acquire_device_slot(tmp_path, 3) as first:
        with acquire_device_slot(tmp_path, 3) as second, acquire_device_slot(tmp_path, 3) as third:
            assert (first, second, third) == (0, 1, 2)
        with acquire_device_slot(tmp_path, 3) as reused:
            assert reused == 1


def test_choose_device_assigns_gpus_round_robin(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    assert [select_device("cuda", slot).index for slot in range(5)] == [0, 1, 2, 0, 1]
    assert [select_device("cuda:1", slot).index for slot in range(3)] == [1, 2, 1]
    with pytest.raises(SkyablateError, match="devices=4 needs that many GPUs"):
        require_devices("cuda", 4)


@pytest.mark.slow
def test_loader_ranks_partition_single_process_batches():
    settings = compose_settings(*TINY)
    samples = build_dataset(settings, read_split(settings, "train"), 32)
    single_process, first, second = (
        next(load_epochs(samples, 4 // world_size, [1], rank=rank, world_size=world_size))
        for rank, world_size in ((0, 1), (0, 2), (1, 2))
    )
    for batch, even, odd in zip(single_process, first, second, strict=True):
        assert torch.equal(batch.images[0::2], even.images)
        assert torch.equal(batch.images[1::2], odd.images)


DDP = (*TINY, "data.scenes.val=5", "batch_size=2", "devices=2")


@pytest.mark.slow
def test_ddp_sweep_stores_one_run_per_job_and_leaves_no_process(tmp_path):
    store = tmp_path / "runs"
    with Command(tmp_path / "log", "-m", *DDP, "neck=pan,aff", f"store={store}") as command:
        assert command.wait_for_clean_exit() == 0
    assert [run.get_state() for run in list_runs(store)] == ["finished"] * 2
    assert len(read_wandb_runs(store)) == 2


@pytest.mark.slow
def test_ddp_validation_matches_single_process_for_uneven_shards(skyablate, trained_run, tmp_path):
    overrides = ("epochs=1", "data.scenes.train=8", "data.scenes.val=5", "batch_size=8", "devices=2", "device=cpu")
    assert skyablate("train", *overrides, f"weights={trained_run}", f"store={tmp_path}").status == 0
    (run,) = list_runs(tmp_path)
    result, single_process = run.read_result(), json.loads(skyablate("eval", run.path, "--json").out)
    assert result["images"]["val"] == 5
    assert result["map50"] > 0.05
    assert (single_process["map50"], single_process["miss_rate"]) == pytest.approx(
        (result["map50"], result["miss_rate"]), abs=1e-5
    )


@pytest.mark.slow
def test_ddp_gradients_match_single_process(skyablate, tmp_path):
    """With batches of equal images, batch statistics and loss means are the same however a batch is split."""
    root = write_visdrone(tmp_path / "set", train=1)
    for subdirectory, suffix in (("images", "png"), ("annotations", "txt")):
        directory = root / "VisDrone2019-DET-train" / subdirectory
        for stem in "abc":
            shutil.copy(directory / f"train_0.{suffix}", directory / f"{stem}.{suffix}")
    overrides = ["data=visdrone", f"data.root={root}", "model=yolov5n", "resolution=128", "augment=none", "epochs=1"]
    overrides += ["batch_size=4", "precision=float32", "schedule.clip_norm=1e9", "device=cpu", "wandb.mode=disabled"]
    momenta = []
    for devices in (1, 2):
        skyablate("train", *overrides, f"devices={devices}", f"store={tmp_path / str(devices)}")
        (state,) = torch.load(list_runs(tmp_path / str(devices))[0].checkpoint, weights_only=True)["optimizer_states"]
        momenta.append(torch.cat([entry["momentum_buffer"].flatten() for entry in state["state"].values()]))
    assert (momenta[0] - momenta[1]).norm() < 0.01 * momenta[0].norm()


@pytest.mark.slow
def test_ddp_resumes_bit_identically_after_rank_is_killed(skyablate, tmp_path):
    config_dir = write_faulty_option(tmp_path / "conf", "killed", "SIGKILL", step=6, unless_exists=tmp_path / "killed")
    command = ["train", *DDP, "attention=killed", "wandb.mode=disabled", "--config-dir", config_dir]
    # The norms freeze within the first epoch, when the ranks' statistics differ.
    command += ["crops=small", "crops.side=64", "crops.frozen_norms=0.75", "steps_per_epoch=4"]
    assert "SIGKILL" in skyablate(*command, f"store={tmp_path / 'a'}").err
    assert "Resuming after epoch 1" in skyablate(*command, f"store={tmp_path / 'a'}").err
    skyablate(*command, f"store={tmp_path / 'b'}")
    assert list_runs(tmp_path / "a")[0].weights.read_bytes() == list_runs(tmp_path / "b")[0].weights.read_bytes()
