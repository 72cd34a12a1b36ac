import pytest

from faulty_parts import write_faulty_option
from skyablate.runs.store import list_runs
from skyablate.utils.processes import count_usable_cores
from support import TINY

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("launcher", ["basic", "joblib"])
def test_sweep_reports_stores_and_retries_only_failed_jobs(skyablate, tmp_path, launcher):
    config_dir = tmp_path / "conf"
    write_faulty_option(config_dir, "crashes", "SIGSEGV", step=2, unless_exists=tmp_path / "crashed")
    write_faulty_option(config_dir, "out_of_memory", "memory", step=2, unless_exists=tmp_path / "ran_out")
    command = [
        "train",
        "-m",
        *TINY,
        "attention=crashes,none,out_of_memory",
        f"store={tmp_path}",
        "--config-dir",
        config_dir,
    ]

    first = skyablate(*command, f"hydra/launcher={launcher}")
    assert first.status == 1
    runs = {run.read_settings().options["attention"]: run for run in list_runs(tmp_path)}
    assert [runs[name].get_state() for name in ("crashes", "none", "out_of_memory")] == ["failed", "finished", "failed"]
    for name, cause in (("crashes", "SIGSEGV"), ("out_of_memory", "allocate memory")):
        (line,) = (line for line in first.err.splitlines() if f"attention={name} FAILED" in line)
        assert cause in line
        assert str(runs[name].log) in line
        assert cause in runs[name].read_failure()
        assert "faulty_parts.py" in runs[name].log.read_text()
        assert cause in first.out
    if launcher == "basic":
        assert first.err.index("crashes FAILED") < first.err.index("[2/3]")
        # A retry depends only on the stored states, which are equal for both launchers.
        second = skyablate(*command)
        assert (second.status, "1 finished, 2 to train" in second.err) == (0, True)
        assert not any(run.failure.exists() for run in runs.values())
    else:
        assert (first.err.count(": Training on cpu"), first.err.count(": mAP50")) == (3, 1)
        thread_count = int(runs["none"].read_result()["provenance"][0]["device"].split()[-2])
        assert thread_count <= max(count_usable_cores() // 2, 1)


def test_train_reports_truncated_checkpoint_without_changing_it(skyablate, tmp_path):
    config_dir = write_faulty_option(tmp_path / "conf", "raises", "raise", step=3, unless_exists=tmp_path / "raised")
    command = [
        "train",
        *TINY,
        "attention=raises",
        "wandb.mode=disabled",
        f"store={tmp_path}",
        "--config-dir",
        config_dir,
    ]
    skyablate(*command)
    (run,) = list_runs(tmp_path)
    run.checkpoint.write_bytes(truncated := run.checkpoint.read_bytes()[:5000])
    result = skyablate(*command)
    assert (result.status, f"{run.checkpoint} is damaged" in result.err) == (0, True)
    assert (run.path / "last.ckpt.bak").read_bytes() == truncated
