"""The logic of `make check-gpu`, with stub commands in place of training."""

import importlib
import json
import sys
from pathlib import Path

import psutil
import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(BENCHMARKS)
    check_gpu, gpu_figures, gpu_measurements, gpu_targets = map(
        importlib.import_module, ["check_gpu", "gpu_figures", "gpu_measurements", "gpu_targets"]
    )

# Crashes at batch size 4, hangs at resolution 96, and otherwise writes a run with known timings.
STUB_COMMAND = """
import json, pathlib, subprocess, sys, time
overrides = dict(word.split("=") for word in sys.argv[2:])
if overrides["batch_size"] == "4":
    sys.exit("stub crash")
if overrides["resolution"] == "96":
    print(subprocess.Popen(["sleep", "60"], start_new_session=True).pid, flush=True)
    time.sleep(60)
run = pathlib.Path(overrides["store"], "run")
run.mkdir(parents=True)
(run / "train.log").write_text(f"INFO First step finished at {time.time() + 100:.3f}")
(run / "curves.csv").write_text("epoch,seconds,data_wait_seconds,val_seconds\\n1,9,5,\\n2,0.5,0.01,1\\n")
(run / "result.json").write_text(json.dumps({"data_wait_share": 0.5, "provenance": [{"precision": "bf16"}]}))
"""


def make_measurements(section, key, **figures):
    return {f"{section}/{side}": {"status": "ok", key: figure} for side, figure in figures.items()}


@pytest.fixture
def run_check(monkeypatch, tmp_path, capsys):
    """Runs `main` on the CPU with the stub command and no peers. Returns the exit status and the document."""
    monkeypatch.setattr(gpu_measurements, "OUR_COMMAND", (sys.executable, "-c", STUB_COMMAND))
    monkeypatch.setattr("peer.DISTINCT_SCENE_COUNT", 2)

    def run(*arguments):
        output = tmp_path / "document.json"
        common = ["--device", "cpu", "--peer-environment", str(tmp_path / "absent"), "--output", str(output)]
        exit_status = check_gpu.main([*common, *arguments])
        document = json.loads(capsys.readouterr().out)
        assert document == json.loads(output.read_text())
        return exit_status, document

    return run


def test_evaluate_targets_compares_speed_and_memory_with_the_faster_peer():
    section = "train_640_batch_64"
    rates = {"skyablate": 2000, "yolov5": 500, "ultralytics": 800, "ultralytics_compiled": 1000}
    measurements = make_measurements(section, "images_per_s", **rates)
    for record, memory_mb in zip(measurements.values(), [15, 20, 20, 10], strict=True):
        record["peak_gpu_memory_mb"] = memory_mb
    targets = gpu_targets.evaluate_targets(measurements)
    speed, memory = targets[section], targets[f"{section}_memory"]
    assert (speed["faster_peer"], speed["ratio"], speed["met"]) == ("ultralytics_compiled", 2, True)
    assert (memory["ratio"], memory["met"]) == (1.5, False)


def test_evaluate_targets_multiplies_the_peer_command_by_the_row_count():
    measurements = make_measurements("study", "seconds", skyablate=45, yolov5=30, ultralytics=50)
    study = gpu_targets.evaluate_targets(measurements)["study"]
    assert (study["peers"], study["ratio"], study["met"]) == ({"yolov5": 270, "ultralytics": 450}, 6, False)


@pytest.mark.parametrize(("our_seconds", "expected"), [(1, None), (4, False)])
def test_evaluate_targets_cannot_confirm_a_target_without_every_peer(our_seconds, expected):
    measurements = make_measurements("validation", "val_seconds", skyablate=our_seconds, yolov5=8)
    measurements["validation/ultralytics"] = {"status": "failed", "reason": "exit status 1"}
    target = gpu_targets.evaluate_targets(measurements)["validation"]
    assert (target["ratio"], target["met"]) == (8 / our_seconds, expected)
    assert target["reason"] == "validation/ultralytics: exit status 1"


def test_evaluate_targets_reports_a_warm_start_only_after_a_cold_one():
    measurements = make_measurements("train_640_batch_8", "first_step_seconds", skyablate=12)
    assert gpu_targets.evaluate_targets(measurements)["start_up_warm"]["met"] is None
    measurements |= make_measurements("validation", "first_step_seconds", skyablate=30)
    targets = gpu_targets.evaluate_targets(measurements)
    assert (targets["start_up_cold"]["met"], targets["start_up_warm"]["met"]) == (True, False)


def test_summarize_overlap_counts_shared_time_once_and_gaps_not_at_all():
    summary = gpu_figures.summarize_overlap([(0, 4), (2, 6), (10, 14)], images_per_job=100)
    assert summary == {"training_seconds": 10, "aggregate_images_per_s": 30, "max_concurrent_jobs": 2}


def test_check_gpu_succeeds_when_targets_are_missed_or_peers_are_absent(run_check):
    exit_status, document = run_check("--only", "train_640_batch_8")
    ours, target = document["measurements"]["train_640_batch_8/skyablate"], document["targets"]["train_640_batch_8"]
    assert exit_status == 0
    assert (ours["images_per_s"], ours["data_wait_share"], ours["peak_gpu_memory_mb"]) == (24, 0.02, None)
    assert 100 < ours["first_step_seconds"] < 110
    assert (target["ours"], target["ratio"], target["met"]) == (24, None, None)
    assert "--peer-path" in target["reason"]


def test_check_gpu_records_a_crash_and_continues(run_check):
    exit_status, document = run_check("--only", "validation", "train_640_batch_8", "--skip-peers")
    crashed = document["measurements"]["validation/skyablate"]
    assert (exit_status, crashed["status"], crashed["output_tail"]) == (1, "failed", "stub crash\n")
    assert document["targets"]["train_640_batch_8"]["ours"] == 24


def test_check_gpu_kills_the_process_tree_at_a_timeout(run_check, monkeypatch):
    monkeypatch.setattr(gpu_measurements, "RUN_TIMEOUT", 0.02)
    exit_status, document = run_check("--only", "train_1504_batch_8", "--timeout", "100")
    hung = document["measurements"]["train_1504_batch_8/skyablate"]
    assert (exit_status, hung["status"]) == (1, "timeout")
    pid = int(hung["output_tail"])
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_check_gpu_skips_measurements_after_the_deadline(run_check):
    exit_status, document = run_check("--only", "study", "--timeout", "1")
    assert (exit_status, document["targets"]["study"]["met"]) == (0, None)
    assert "deadline" in document["measurements"]["study/skyablate"]["reason"]


def test_check_gpu_fails_when_a_cuda_test_fails(run_check, monkeypatch, tmp_path):
    (tmp_path / "test_stub.py").write_text(
        "import pytest\npytestmark = pytest.mark.cuda\n"
        "def test_passes(): pass\ndef test_skips(): pytest.skip()\ndef test_fails(): raise ValueError('stub')\n"
    )
    monkeypatch.setattr(gpu_measurements, "BENCHMARKS_DIRECTORY", tmp_path / "benchmarks")
    monkeypatch.setattr(gpu_measurements, "count_usable_cores", lambda: 1)
    exit_status, document = run_check("--only", "tests")
    tests = document["tests"]
    assert (exit_status, tests["passed"], tests["failed"], tests["skipped"]) == (1, 1, 1, 1)
    assert tests["failures"] == {"test_stub::test_fails": "ValueError: stub"}


def test_check_gpu_refuses_to_run_without_a_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(SystemExit, match="no GPU"):
        check_gpu.main([])
