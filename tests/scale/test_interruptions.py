"""After any interruption, repeating the command resumes and gives the same result."""

import json
import os
import random
import signal
import subprocess
import sys
import time

import pytest
import torch

from faulty_parts import write_faulty_option
from processes import Command, build_make_command
from skyablate.runs.store import list_runs
from support import TINY, write_visdrone

pytestmark = pytest.mark.slow

# `make test-kills` increases this.
KILL_COUNT = int(os.environ.get("SKYABLATE_TEST_KILLS", "2"))
SLOW_ATTENTION = ("+attention._target_=faulty_parts.Slow", "+attention._partial_=true")


def list_states(skyablate, store):
    return sorted(run["state"] for run in json.loads(skyablate("runs", "--store", store, "--json").out))


def test_train_is_bit_identical_after_random_kills(skyablate, tmp_path):
    overrides = [*TINY, *SLOW_ATTENTION, f"epochs={5 * KILL_COUNT}", "optimizer=sgd", "schedule.images_per_update=64"]
    overrides += ["augment.final_epochs_without_mosaic=4"]
    rng, store = random.Random(0), tmp_path / "killed"
    for kill_index in range(KILL_COUNT):
        with Command(tmp_path / "log", *overrides, f"store={store}", f"workers={kill_index % 2}") as command:
            command.wait_for(lambda: list(store.glob("*/train.log")) and "[1/1]" in command.output)
            if kill_index % 5 != 4:  # four of five kills occur in training, and the fifth during startup
                epoch_count = list_runs(store)[0].count_completed_epochs()
                command.wait_for(
                    lambda epoch_count=epoch_count: list_runs(store)[0].count_completed_epochs() > epoch_count
                )
            time.sleep(rng.uniform(0, 0.4))
            # Alternately kill only the command, as a user does, and all its processes, as a power failure does.
            for process in command.list_processes() if kill_index % 2 else [command]:
                process.kill()
            assert command.wait_for_clean_exit() == -signal.SIGKILL
        assert list_states(skyablate, store) == ["interrupted"]

    resumed = skyablate("train", *overrides, f"store={store}")
    assert "Resuming after epoch" in resumed.err
    skyablate("train", *overrides, f"store={tmp_path / 'uninterrupted'}")
    (killed,), (uninterrupted,) = list_runs(store), list_runs(tmp_path / "uninterrupted")
    assert killed.weights.read_bytes() == uninterrupted.weights.read_bytes()
    actual, expected = (torch.load(run.checkpoint, weights_only=True) for run in (killed, uninterrupted))
    torch.testing.assert_close(actual["state_dict"], expected["state_dict"], atol=0, rtol=0)
    torch.testing.assert_close(
        actual["optimizer_states"][0]["state"], expected["optimizer_states"][0]["state"], atol=0, rtol=0
    )
    assert actual["optimizer_states"][0]["param_groups"] == expected["optimizer_states"][0]["param_groups"]
    assert killed.read_result()["map50"] == uninterrupted.read_result()["map50"]
    assert not list(killed.path.glob(".draft*"))


@pytest.mark.parametrize(
    ("stop_signal", "launcher"), [(signal.SIGINT, "basic"), (signal.SIGINT, "joblib"), (signal.SIGKILL, "joblib")]
)
def test_sweep_leaves_checkpoint_and_no_process_after_signal(skyablate, tmp_path, stop_signal, launcher):
    config_dir = write_faulty_option(tmp_path / "conf", "hangs", "hang", step=3, unless_exists=tmp_path / "hanging")
    overrides = ["-m", *TINY, "attention=hangs,se", "workers=1", f"hydra/launcher={launcher}", f"store={tmp_path}"]
    with Command(tmp_path / "log", *overrides, "--config-dir", config_dir) as command:
        command.wait_for((tmp_path / "hanging").exists)
        assert "running" in list_states(skyablate, tmp_path)
        # A terminal sends Ctrl-C to the whole group; `kill -9` targets one process.
        os.killpg(command.pid, stop_signal) if stop_signal == signal.SIGINT else command.kill()
        assert command.wait_for_clean_exit() in (130, -signal.SIGKILL)
    (run,) = (run for run in list_runs(tmp_path) if run.read_settings().options["attention"] == "hangs")
    assert (run.get_state(), run.checkpoint.exists()) == ("interrupted", True)


def test_make_ablation_accepts_any_root_path_and_resumes_after_sigterm(skyablate, tmp_path):
    config_dir = write_faulty_option(tmp_path / "conf", "hangs", "hang", step=3, unless_exists=tmp_path / "hanging")
    rows = [{"name": name, "overrides": [f"attention={name}"]} for name in ("none", "hangs", "se")]
    study, store = tmp_path / "study.yaml", tmp_path / "runs"
    study.write_text(json.dumps({"rows": rows}))
    root = write_visdrone(tmp_path / "无人机 (1)", train=8)
    overrides = ["budget=demo", *(override for override in TINY if not override.startswith("data."))]
    overrides += ["wandb.mode=disabled", f"store={store}", "--config-dir", str(config_dir)]
    variables = [f"STUDY={study}", "DATA=visdrone", f"ROOT={root}", "SEEDS=1", f"ARGS={' '.join(overrides)}"]

    with Command(tmp_path / "log", program=build_make_command("ablation", *variables)) as command:
        command.wait_for((tmp_path / "hanging").exists)
        assert any("--report" in process.cmdline() for process in command.list_processes())
        assert list_states(skyablate, store) == ["finished", "queued", "running"]
        command.terminate()
        assert command.wait_for_clean_exit() != 0
    assert list_states(skyablate, store) == ["finished", "interrupted", "interrupted"]

    overrides += ["data=visdrone", f"data.root={root}"]
    resumed = skyablate("study", study, *overrides)
    assert resumed.status == 0
    assert "1 finished, 2 to train" in resumed.err
    assert resumed.err.count("Resuming after epoch 1") == 1
    assert "3 finished, 3 to train" in skyablate("study", study, *overrides, "seeds=2", "--dry-run").err
    assert "0 finished, 3 to train" in skyablate("study", study, *overrides, "epochs=3", "--dry-run").err


def has_mount_namespace():
    return subprocess.run("unshare -rm true", shell=True, capture_output=True).returncode == 0


@pytest.mark.skipif(not has_mount_namespace(), reason="needs a mount namespace, for a small file system")
def test_train_reports_full_disk_and_keeps_checkpoint(skyablate, tmp_path):
    config_dir = write_faulty_option(tmp_path / "conf", "hangs", "hang", step=3, unless_exists=tmp_path / "hanging")
    overrides = [*TINY, "attention=hangs", "--config-dir", config_dir]
    # The disk is filled while the job waits in its second epoch. Its contents are copied out before it is unmounted.
    script = """
        mkdir "$0/disk" && mount -t tmpfs -o size=20m tmpfs "$0/disk"
        "$@" "store=$0/disk/runs" & job=$!
        until [ -e "$0/hanging" ]; do kill -0 $job || exit 99; sleep 0.05; done
        cat /dev/zero > "$0/disk/filler" 2> /dev/null
        touch "$0/hanging.go"
        wait $job; status=$?
        cp -a "$0/disk/runs" "$0/runs"
        exit $status
    """
    program = ["unshare", "-rm", "sh", "-c", script, tmp_path, sys.executable, "-m", "src.train"]
    with Command(tmp_path / "log", *overrides, program=program) as command:
        assert command.wait_for_clean_exit() == 1
    assert "No space left on device" in command.output

    (run,) = list_runs(tmp_path / "runs")
    assert not run.is_finished
    assert "Resuming after epoch 1" in skyablate("train", *overrides, f"store={tmp_path / 'runs'}").err
    skyablate("train", *overrides, f"store={tmp_path / 'uninterrupted'}")
    assert run.weights.read_bytes() == list_runs(tmp_path / "uninterrupted")[0].weights.read_bytes()
