"""A study on a real Slurm, which `make test-slurm` starts."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from faulty_parts import write_faulty_option
from processes import Command, wait_until
from skyablate.runs.store import list_runs
from support import TINY

pytestmark = pytest.mark.slurm


def run_slurm_command(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def preempt_job(job_id):
    run_slurm_command("sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=true")


def requeue_job(job_id):
    run_slurm_command("scontrol", "requeue", job_id)


def signal_time_limit(job_id):
    run_slurm_command("scancel", "--signal=USR2", job_id)


@pytest.mark.parametrize("interrupt", [preempt_job, requeue_job, signal_time_limit])
def test_study_resumes_interrupted_slurm_job(tmp_path, interrupt):
    config_dir = write_faulty_option(tmp_path / "conf", "hangs", "hang", step=3, unless_exists=tmp_path / "hanging")
    study, store = tmp_path / "two.yaml", tmp_path / "runs"
    study.write_text(json.dumps({"rows": [{"name": "hangs", "overrides": ["attention=hangs"]}, {"name": "plain"}]}))
    program = [Path(sys.executable).with_name("skyablate"), "study", study, *TINY, "--config-dir", config_dir]
    cluster = ["hydra/launcher=submitit_slurm", "hydra.launcher.cpus_per_task=2"]

    with Command(tmp_path / "log", *cluster, f"store={store}", program=program) as command:
        command.wait_for((tmp_path / "hanging").exists)
        assert sorted(run.get_state() for run in list_runs(store)) == ["queued", "running"]
        (job_id,) = run_slurm_command("squeue", "--noheader", "--states=RUNNING", "--format=%i")
        interrupt(job_id)
        wait_until(
            lambda: job_id in run_slurm_command("squeue", "--noheader", "--array", "--states=PENDING", "--format=%i")
        )
        # Slurm would otherwise hold a requeued job for two minutes.
        run_slurm_command("scontrol", "update", f"JobId={job_id}", "StartTime=now")
        assert command.wait(400) == 0, command.output
    assert "FAILED" not in command.output
    runs = {run.read_settings().options["attention"]: run for run in list_runs(store)}
    assert "Resuming after epoch 1" in runs["hangs"].log.read_text()

    # The thread count determines the summation order, so it must equal the job's.
    thread_count = runs["hangs"].read_result()["provenance"][0]["device"].split()[-2]
    with Command(
        tmp_path / "log", f"store={tmp_path / 'local'}", program=["env", f"OMP_NUM_THREADS={thread_count}", *program]
    ) as local:
        assert local.wait_for_clean_exit() == 0
    for run in runs.values():
        assert run.weights.read_bytes() == (tmp_path / "local" / run.id / run.weights.name).read_bytes()
