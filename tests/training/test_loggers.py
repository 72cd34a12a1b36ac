import csv
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext

import numpy as np
import pytest
import wandb
import yaml
from pytorch_lightning.loggers import WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from faulty_loggers import find_wandb_cores
from faulty_parts import write_faulty_option
from skyablate.config.composer import Composer
from skyablate.errors import SkyablateError
from skyablate.runs.job import JobFactory
from skyablate.runs.store import list_runs
from skyablate.training.loggers import wandb_session
from skyablate.training.loggers.run_loggers import check_loggers, open_loggers
from skyablate.training.loggers.wandb_state import read_logged_mode
from skyablate.utils.progress import Reporter
from support import TINY, compose_settings
from wandb_files import read_wandb_runs
from wandb_server import serve_wandb

RESULT = {"classes": ["car"], "ap50_per_class": [0.5], "map50": 0.5, "map50_95": 0.25, "confidence": 0.1}
ROWS = [{"epoch": epoch, "box_loss": 1 / epoch} for epoch in (1, 2, 3)]
SCORED_ROWS = [*ROWS[:2], {**ROWS[2], "map50": 0.5}]


class RecordingReporter(Reporter):
    def __init__(self):
        self.messages = []

    def report_message(self, message):
        self.messages.append(message)


@pytest.fixture
def reporter():
    return RecordingReporter()


@pytest.fixture
def server(monkeypatch):
    with serve_wandb(monkeypatch) as server:
        yield server


@pytest.fixture
def make_job(tmp_path):
    def make_job(*overrides):
        job = JobFactory()("label", "study", Composer().compose_settings([*TINY, f"store={tmp_path}", *overrides]))
        job.run.path.mkdir(parents=True, exist_ok=True)
        return job

    return make_job


def select_values(history, key):
    return [(row["epoch"], row[key]) for row in history if key in row]


def log_rows(job, reporter, rows):
    with open_loggers(job, reporter) as run_loggers:
        run_loggers.log_history(rows)


@pytest.mark.slow
def test_sweep_logs_one_wandb_run_per_job_and_marks_a_failure(skyablate, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "inherited")
    conf = write_faulty_option(tmp_path / "conf", "raises", "raise", step=2)
    cli_result = skyablate("train", "-m", *TINY, "attention=se,raises,cbam", f"store={tmp_path}", "--config-dir", conf)
    assert cli_result.status == 1
    assert "attention=raises FAILED: RuntimeError: injected fault" in cli_result.err

    runs = read_wandb_runs(tmp_path)
    assert {run.name: (run.config["options"]["attention"], run.exit_code) for run in runs} == {
        "attention=se": ("se", 0),
        "attention=raises": ("raises", 1),
        "attention=cbam": ("cbam", 0),
    }
    assert len({run.id for run in runs}) == 3
    (group,) = {run.group for run in runs}
    assert group.startswith("sweep-attention-")


@pytest.mark.slow
def test_train_logs_each_epoch_once_and_no_image_or_weights(finished_run):
    (run,) = read_wandb_runs(finished_run.path)
    for key in ("box_loss", "objectness_loss", "class_loss", "map50", "miss_rate"):
        assert [epoch for epoch, _ in select_values(run.history, key)] == [1, 2, 3]
    assert run.tags == ["demo"]
    assert not list(run.directory.glob("files/media"))
    assert not run.artifacts


@pytest.mark.slow
def test_train_logs_requested_images_and_weights(skyablate, tmp_path):
    overrides = ["epochs=1", "wandb.images=2", "wandb.log_model=true", f"store={tmp_path}"]
    assert skyablate("train", *TINY, *overrides).status == 0
    (run,), (stored_run,) = read_wandb_runs(tmp_path), list_runs(tmp_path)
    assert len(list(run.directory.glob("files/media/images/*.jpg"))) == 2
    (artifact,) = run.artifacts
    assert (artifact.name, artifact.type) == (f"model-{stored_run.id}", "model")
    assert [entry.local_path for entry in artifact.manifest.contents] == [str(stored_run.weights)]


@pytest.mark.slow
def test_train_finishes_if_wandb_core_dies(skyablate, tmp_path):
    cli_result = skyablate("train", *TINY, "+attention._target_=faulty_loggers.ServiceKiller", f"store={tmp_path}")
    assert cli_result.status == 0, cli_result.err
    assert list_runs(tmp_path)[0].is_finished
    assert cli_result.err.count("W&B: ") == 1


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "hung"])
@pytest.mark.parametrize("stage", ["init", "log", "global_log", "summary", "finish"])
@pytest.mark.slow
def test_open_loggers_contains_a_failure_of_wandb_core(make_job, reporter, monkeypatch, signal_number, stage):
    def inject_fault():
        monkeypatch.setattr(wandb_session, "CALL_TIMEOUT", 2)
        (process,) = find_wandb_cores()
        process.send_signal(signal_number)
        fault_times.append(time.monotonic())

    def setup_with_fault(settings=None):
        setup = original_setup(settings)
        if not fault_times:
            inject_fault()
        return setup

    job, original_setup, fault_times = make_job("wandb.mode=offline"), wandb.setup, []
    monkeypatch.setattr(wandb_session, "INIT_TIMEOUT", 1 if stage == "init" else 20)
    monkeypatch.setattr(wandb_session, "FINISH_TIMEOUT", 1)
    if stage == "init":
        monkeypatch.setattr(wandb, "setup", setup_with_fault)
    with open_loggers(job, reporter) as run_loggers:
        (logger,) = run_loggers.loggers
        if stage in ("log", "global_log", "summary"):
            inject_fault()
        if stage == "summary":
            logger.experiment.summary.get("map50")
        for _ in range(100 if stage.endswith("log") else 1):  # enough to fill the socket's buffer
            (wandb.log if stage == "global_log" else logger.log_metrics)({"text": "x" * 50_000})
        logger.experiment.summary["custom"] = 1
        run_loggers.log_history(ROWS)
        run_loggers.log_result(RESULT, [])
        if stage == "finish":
            inject_fault()
    assert time.monotonic() - fault_times[0] < 15
    assert len(reporter.messages) == 1, reporter.messages
    assert (find_wandb_cores(), wandb.run) == ([], None)


def test_open_loggers_works_again_after_a_failure(make_job, reporter):
    with open_loggers(make_job(), reporter):
        find_wandb_cores()[0].kill()
    job = make_job("seed=1")
    log_rows(job, reporter, ROWS)
    assert [(len(run.history), run.exit_code) for run in read_wandb_runs(job.run.path)] == [(3, 0)]
    assert len(reporter.messages) == 1


@pytest.mark.parametrize(("name", "value"), [("WANDB_MODE", "invalid"), ("WANDB_API_KEY", "invalid key")])
def test_open_loggers_contains_an_invalid_environment(make_job, reporter, server, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    log_rows(make_job(), reporter, ROWS)
    (message,) = reporter.messages
    assert "did not start" in message
    assert not server.runs


def test_open_loggers_falls_back_to_offline_in_an_outage(make_job, reporter, server, monkeypatch):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "1")
    server.is_available = False
    job = make_job()
    log_rows(job, reporter, ROWS)
    (message,) = reporter.messages
    assert message.startswith("W&B: logging offline")
    assert [(len(run.history), run.exit_code) for run in read_wandb_runs(job.run.path)] == [(3, 0)]


def test_open_loggers_stops_waiting_for_an_upload_in_an_outage(make_job, reporter, server, monkeypatch):
    monkeypatch.setattr(wandb_session, "FINISH_TIMEOUT", 1)
    job = make_job()
    with open_loggers(job, reporter) as run_loggers:
        server.is_available = False
        run_loggers.log_history(ROWS)
        start_time = time.monotonic()
    assert time.monotonic() - start_time < wandb_session.CALL_TIMEOUT
    (wandb_directory,) = job.run.path.glob("wandb/run-*")
    assert len(reporter.messages) == 2
    assert f"`wandb sync {wandb_directory}`" in reporter.messages[1]


def test_open_loggers_prints_the_url_and_continues_an_online_run(make_job, reporter, server):
    job = make_job()
    with open_loggers(job, reporter) as run_loggers:
        run_loggers.log_history(ROWS[:1])
        run_loggers.loggers[0].log_metrics({"train/loss": 1, "epoch": 2}, step=5)
    for rows in (ROWS, SCORED_ROWS, SCORED_ROWS):
        log_rows(job, reporter, rows)
    ((run_id, run),) = server.runs.items()
    assert select_values(run.history, "box_loss") == select_values(ROWS, "box_loss")
    assert select_values(run.history, "map50") == [(3, 0.5)]
    assert reporter.messages == [f"W&B: {server.url}/someone/skyablate/runs/{run_id}"] * 4
    assert read_logged_mode(job.run.path) == "online"


def test_open_loggers_continues_an_online_run_of_0_3_1(make_job, reporter, server):
    job = make_job()
    with wandb_session.open_session(job.settings.wandb, job.run.path, reporter, group="study") as session:
        for row in ROWS[:2]:
            session.run.log(row, step=row["epoch"], commit=True)
    log_rows(job, reporter, ROWS)
    (run,) = server.runs.values()
    assert select_values(run.history, "box_loss") == select_values(ROWS, "box_loss")


def test_open_loggers_replaces_a_deleted_online_run(make_job, reporter, server):
    job = make_job()
    log_rows(job, reporter, ROWS[:1])
    server.deleted_ids.add(server.runs.popitem()[0])
    for rows in (ROWS[:2], ROWS):
        log_rows(job, reporter, rows)
    (run,) = server.runs.values()
    assert select_values(run.history, "box_loss") == select_values(ROWS, "box_loss")
    assert not read_wandb_runs(job.run.path)


def test_open_loggers_ignores_an_inherited_run_identity(make_job, reporter, server, monkeypatch):
    variables = {"WANDB_RUN_ID": "inherited", "WANDB_RESUME": "must", "WANDB_SWEEP_ID": "1", "WANDB_SERVICE": "stale"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for seed in (0, 1):
        log_rows(make_job(f"seed={seed}"), reporter, ROWS)
    assert [len(run.history) for run in server.runs.values()] == [3, 3]
    assert variables.items() <= os.environ.items()


def test_open_loggers_applies_project_group_and_tags(make_job, reporter, monkeypatch):
    for name, value in {"WANDB_PROJECT": "drones", "WANDB_RUN_GROUP": "night", "WANDB_TAGS": "b,c"}.items():
        monkeypatch.setenv(name, value)
    jobs = make_job("wandb.tags=[a,b]"), make_job("seed=1", "wandb.project=p", "wandb.group=g", "+logger.wandb.name=n")
    for job in jobs:
        log_rows(job, reporter, [])
    assert [(run.project, run.group, run.name, run.tags) for job in jobs for run in read_wandb_runs(job.run.path)] == [
        ("drones", "night", "label", ["demo", "a", "b", "c"]),
        ("p", "g", "n", ["demo", "b", "c"]),
    ]


def test_log_history_gives_a_resumed_offline_run_every_row(make_job, reporter):
    job = make_job()
    log_rows(job, reporter, ROWS[:1])
    with open_loggers(job, reporter) as run_loggers:
        for rows in (ROWS[:1], ROWS[:2], ROWS, SCORED_ROWS):
            run_loggers.log_history(rows)
    resumed_run = max(read_wandb_runs(job.run.path), key=lambda run: len(run.history))
    assert select_values(resumed_run.history, "box_loss") == select_values(ROWS, "box_loss")
    assert select_values(resumed_run.history, "map50") == [(3, 0.5)]


@pytest.mark.parametrize("override", ["wandb.mode=offline", "wandb.mode=disabled", "trainer.fast_dev_run=true"])
def test_wandb_logger_supports_the_calls_of_a_callback(make_job, reporter, override):
    job = make_job(override)
    is_enabled = override == "wandb.mode=offline"
    with open_loggers(job, reporter) as run_loggers:
        (logger,) = run_loggers.loggers
        assert isinstance(logger, WandbLogger)
        assert isinstance(logger.version, str)
        assert not hasattr(logger.experiment, "missing")
        logger.log_image("sample", [np.zeros((4, 4, 3), np.uint8)])
        logger.log_hyperparams({"extra": 1})
        logger.experiment.summary["custom"] = 2
        assert "custom" in logger.experiment.summary
        assert (logger.experiment.summary["custom"], logger.experiment.config["extra"]) == (2, 1)
        assert bool(find_wandb_cores()) == is_enabled
    assert len(list(job.run.path.glob("wandb/offline-run-*/files/media/images/*.png"))) == is_enabled
    assert any(job.run.path.iterdir()) == is_enabled
    assert not reporter.messages


def test_wandb_logger_continues_after_an_invalid_call(make_job, reporter):
    job = make_job()
    with open_loggers(job, reporter) as run_loggers:
        run_loggers.loggers[0].experiment.log("not a dict")
        run_loggers.log_history(ROWS)
    assert [len(run.history) for run in read_wandb_runs(job.run.path)] == [3]
    assert "TypeError" in reporter.messages[0]


def test_open_session_leaves_the_run_of_the_host_program_open(tmp_path, reporter):
    try:
        host_run = wandb.init(mode="offline", dir=tmp_path, name="host", settings=wandb.Settings(x_disable_stats=True))
        with wandb_session.open_session(compose_settings().wandb, tmp_path, reporter, group="g", name="own") as session:
            session.run.log({"own": 1})
        wandb.log({"host": 1})
        host_run.finish()
    finally:
        wandb.teardown()
    assert {run.name: run.history[0][run.name] for run in read_wandb_runs(tmp_path)} == {"host": 1, "own": 1}


@pytest.mark.parametrize(
    ("requested_mode", "environment", "netrc_host", "expected_mode"),
    [
        ("auto", {}, None, "offline"),
        ("online", {}, None, "offline"),
        ("auto", {}, "example.org", "offline"),
        ("auto", {}, "server", "online"),
        ("auto", {"WANDB_API_KEY": "k" * 40}, None, "online"),
        ("auto", {"WANDB_API_KEY": "k" * 40, "WANDB_MODE": "offline"}, None, "offline"),
        ("auto", {"WANDB_MODE": "disabled"}, None, "disabled"),
        ("offline", {"WANDB_API_KEY": "k" * 40}, None, "offline"),
    ],
)
def test_resolve_mode_is_online_only_with_a_login(
    monkeypatch, tmp_path, server, requested_mode, environment, netrc_host, expected_mode
):
    monkeypatch.delenv("WANDB_API_KEY")
    if netrc_host:
        netrc_host = server.url.removeprefix("http://") if netrc_host == "server" else netrc_host
        (tmp_path / "netrc").write_text(f"machine {netrc_host} login user password {'k' * 40}\n")
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    try:
        assert wandb_session.resolve_mode(requested_mode) == expected_mode
    finally:
        wandb.teardown()


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_read_logged_mode_returns_the_most_private_attempt(make_job, reporter, server, monkeypatch, mode):
    job = make_job()
    log_rows(job, reporter, ROWS[:1])
    monkeypatch.setenv("WANDB_MODE", mode)
    server.request_paths.clear()
    log_rows(job, reporter, ROWS)
    assert read_logged_mode(job.run.path) == mode
    assert not server.request_paths


def test_wandb_session_imports_no_torch():
    script = "import sys, skyablate.training.loggers.wandb_session; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def log_two_attempts(job, reporter):
    for step in (0, 1):
        with open_loggers(job, reporter) as run_loggers:
            (logger,) = run_loggers.loggers
            logger.log_metrics({"train/loss": step + 1}, step)
            logger.finalize("success")
            if step:
                run_loggers.log_result(RESULT, [])
    assert not (job.run.path / "wandb").exists()


def test_csv_logger_keeps_earlier_attempts(make_job, reporter):
    job = make_job("logger=csv")
    log_two_attempts(job, reporter)
    paths = sorted(job.run.path.glob("csv/*/metrics.csv"))
    rows = [row for path in paths for row in csv.DictReader(path.read_text().splitlines())]
    assert [row["train/loss"] for row in rows] == ["1", "2", ""]
    assert rows[-1]["result/map50"] == "0.5"
    assert yaml.safe_load(paths[0].with_name("hparams.yaml").read_text())["run_id"] == job.run.id


def test_tensorboard_logger_keeps_earlier_attempts(make_job, reporter):
    job = make_job("logger=tensorboard")
    log_two_attempts(job, reporter)
    events = EventAccumulator(str(job.run.path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == [1, 2]
    assert [event.value for event in events.Scalars("result/map50")] == [0.5]
    assert job.run.id.encode() in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]


@pytest.mark.parametrize(("option", "logger_count"), [("none", 1), ("wandb", 2)])
def test_open_loggers_adds_a_custom_logger_and_does_not_log_its_arguments(make_job, reporter, option, logger_count):
    custom = "+logger.text._target_=faulty_loggers.TextLogger", "+logger.text.api_key=secret123"
    job = make_job(f"logger={option}", *custom)
    with open_loggers(job, reporter) as run_loggers:
        assert len(run_loggers.loggers) == logger_count
    assert job.run.id in (job.run.path / "logged.txt").read_text()
    assert ["secret123" in str(run.config) for run in read_wandb_runs(job.run.path)] == [False] * (logger_count - 1)


@pytest.mark.parametrize(
    ("overrides", "expected_error"),
    [
        (["logger=wandb"], None),
        (["logger=csv"], None),
        (["logger=tensorboard"], None),
        (["+logger.own._target_=missing.Logger"], "logger.own: cannot import"),
        (["+logger.own._target_=faulty_loggers.UninstalledLogger"], "logger.own: ModuleNotFoundError"),
        (["+logger.own._target_=fractions.Fraction"], "logger.own: fractions.Fraction is not a"),
        (["+logger.own._target_=pytorch_lightning.loggers.WandbLogger"], "both a WandbLogger"),
        (["+logger.own.name=x"], "logger.own has no _target_"),
        (["logger=csv", "+logger.csv.nmae=x"], "no key 'logger.csv.nmae'"),
        (["+logger.wandb.offline=true"], "no key 'logger.wandb.offline'.*wandb.mode"),
    ],
)
@pytest.mark.slow
def test_check_loggers_validates_without_side_effects(tmp_path, monkeypatch, overrides, expected_error):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SkyablateError, match=expected_error) if expected_error else nullcontext():
        check_loggers(compose_settings(*overrides))
    assert not list(tmp_path.iterdir())
    assert not find_wandb_cores()
