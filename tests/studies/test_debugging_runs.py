"""The runner's handling of debugging runs, with training replaced by a stub."""

import pytest

import skyablate as package
from support import TINY


@pytest.fixture
def launched_jobs(monkeypatch):
    """The jobs passed to `train_jobs`. Those with seed 13 fail."""
    launched = []

    def record_jobs(jobs, launcher, reporter):
        for job in jobs:
            launched.append(job)
            job.run.prepare_attempt(job.settings)
            if job.settings.seed == 13:
                job.run.failure.write_text("injected fault\n")

    monkeypatch.setattr("skyablate.studies.runner.preflight_jobs", lambda jobs, launcher, reporter: launcher)
    monkeypatch.setattr("skyablate.studies.runner.train_jobs", record_jobs)
    return launched


def test_debugging_run_is_repeated_and_records_nothing(skyablate, launched_jobs, tmp_path):
    for _ in range(2):
        result = skyablate("train", *TINY, "trainer.fast_dev_run=true", f"store={tmp_path}", "--report")
        assert (result.status, result.out) == (0, "")
        assert "no result was stored" in result.err
    assert len(launched_jobs) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["debug"]


def test_debugging_run_failure_sets_exit_status(skyablate, launched_jobs, tmp_path):
    assert skyablate("train", "-m", *TINY, "trainer.max_steps=2", "seed=0,13", f"store={tmp_path}").status == 1


def test_debugging_and_ordinary_jobs_cannot_be_mixed(skyablate, launched_jobs, tmp_path):
    result = skyablate("train", "-m", *TINY, "trainer.fast_dev_run=true,false", f"store={tmp_path}")
    assert result.status == 2
    assert "'trainer.fast_dev_run=True' is a debugging run" in result.err
    assert not launched_jobs


def test_api_returns_debugging_runs_without_scores(launched_jobs, tmp_path):
    overrides = [*TINY, "trainer.fast_dev_run=true", f"store={tmp_path}"]
    run = package.train(*overrides)
    assert (run.scores, run.failure, run.directory.parent) == ({}, None, tmp_path / "debug")
    study = package.run_study({"rows": [{"name": "baseline"}]}, *overrides, "seed=12", "seeds=2")
    assert [(run.seed, run.failure) for run in study.failed_runs] == [(13, "injected fault")]
