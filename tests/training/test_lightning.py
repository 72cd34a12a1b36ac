"""The groups `trainer`, `callbacks` and `scheduler`, `data.fraction` and stateful losses."""

import csv
import json

import pytest
import torch

from faulty_parts import write_faulty_option
from skyablate.config.composer import Composer
from skyablate.errors import SkyablateError
from skyablate.runs.job import read_split, select_fraction
from skyablate.runs.run_id import compute_run_id
from skyablate.runs.store import list_runs
from skyablate.studies.planner import Planner
from support import TINY, compose_settings

USER_CALLBACK = "+callbacks.mine._target_=user_callbacks.GradientOverflow"


def compute_id(*overrides):
    return compute_run_id(compose_settings(*overrides), {})


def read_curves(run):
    return list(csv.DictReader(run.curves.read_text().splitlines()))


def run_training(skyablate, store, *overrides):
    result = skyablate("train", *TINY, "logger=none", *overrides, f"store={store}")
    assert result.status == 0, result.err
    (run,) = list_runs(store)
    return run, result


@pytest.mark.parametrize(
    "overrides",
    [
        "logger=tensorboard",
        "trainer.profiler=simple",
        "+trainer.log_every_n_steps=1",
        "trainer.limit_train_batches=1.0",
        "validations=2",
        "+callbacks.lr._target_=pytorch_lightning.callbacks.LearningRateMonitor",
        f"{USER_CALLBACK} +callbacks.mine.observer=true",
    ],
)
def test_run_id_ignores_observers(overrides):
    assert compute_id(*overrides.split()) == compute_id()


@pytest.mark.slow
def test_run_id_includes_whatever_can_change_the_result():
    variants = [
        *("seed=0", "scheduler=cosine", "scheduler=constant", "trainer.deterministic=true", "precision=fp16"),
        *("trainer.limit_train_batches=1", "callbacks=early_stopping", "callbacks=early_stopping validations=2"),
        *("callbacks=early_stopping callbacks.early_stopping.patience=1", USER_CALLBACK),
    ]
    assert len({compute_id(*overrides.split()) for overrides in variants}) == len(variants)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.max_epochs=3", "derived from the key 'epochs'"),
        ("trainer.profilr=simple", "Did you mean 'profiler'"),
        ("data.fraction=0", "data.fraction=0 must be"),
        ("data.fraction=half", "data.fraction=half must be"),
    ],
)
def test_settings_reject_invalid_lightning_keys(overrides, message):
    with pytest.raises(SkyablateError, match=message):
        compose_settings(*overrides.split())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.profiler=fancy", "profiler"),
        ("+callbacks.mine._target_=torch.nn.Identity", "callbacks.mine: torch.nn.Identity is not a"),
    ],
)
@pytest.mark.slow
def test_preflight_rejects_invalid_trainer_arguments_and_callbacks(skyablate, tmp_path, override, message):
    result = skyablate("train", *TINY, override, f"store={tmp_path}")
    assert (result.status, message in result.err, list_runs(tmp_path)) == (2, True, [])


@pytest.mark.slow
def test_observers_see_every_metric_and_leave_the_weights_unchanged(skyablate, finished_run, tmp_path):
    recorder = f"+callbacks.mine={{_target_:user_callbacks.MetricsRecorder,observer:true,path:{tmp_path}/metrics}}"
    observers = [recorder, "trainer.profiler=simple", "trainer.log_every_n_steps=1", "trainer.num_sanity_val_steps=1"]
    run, result = run_training(skyablate, tmp_path / "runs", "epochs=3", "validations=2", "logger=csv", *observers)
    assert (run.id, run.weights.read_bytes()) == (finished_run.id, finished_run.weights.read_bytes())
    assert "DetectorModule" in result.err  # the profiler's report

    _sanity_check, second_epoch, final = map(json.loads, (tmp_path / "metrics").read_text().splitlines())
    assert (second_epoch["epoch"], final["epoch"]) == (2, 3)
    for name in ("map50", "map50_95", "false_detection_rate", "miss_rate"):
        assert final[f"val/{name}"] == pytest.approx(run.read_result()[name])
    rows = read_curves(run)
    assert [bool(row["map50"]) for row in rows] == [False, True, True]
    terms = [final[f"val/{name}_loss"] for name in ("box", "objectness", "class")]
    assert float(rows[-1]["val_loss"]) == pytest.approx(sum(terms))

    (metrics_file,) = run.path.glob("csv/*/metrics.csv")
    steps = [row for row in csv.DictReader(metrics_file.read_text().splitlines()) if row["train/box_loss"]]
    assert [(row["step"], float(row["epoch"])) for row in steps] == [(str(step), step // 2 + 1) for step in range(6)]
    assert sum(float(row["train/box_loss"]) for row in steps[-2:]) / 2 == pytest.approx(float(rows[-1]["box_loss"]))
    assert float(steps[-1]["lr"]) == pytest.approx(float(rows[-1]["lr"]))


def test_early_stopping_validates_after_every_epoch_whatever_the_budget():
    assert compose_settings("callbacks=early_stopping", "budget=quick", "epochs=30").validations == 30


@pytest.mark.slow
def test_early_stopping_ends_the_run_and_a_resume_does_not_continue_it(skyablate, tmp_path):
    overrides = ["epochs=20", "validations=10", "callbacks=early_stopping", "callbacks.early_stopping.min_delta=1"]
    overrides.append("callbacks.early_stopping.patience=2")
    run, result = run_training(skyablate, tmp_path, *overrides)
    # Validations follow every second epoch. The first sets the best score, and two more exhaust the patience.
    assert (run.read_result()["train_epochs"], run.read_result()["train_samples"]) == (6, 48)
    assert "Signaling Trainer to stop" in result.err
    weights = run.weights.read_bytes()
    run.result.unlink()
    run_training(skyablate, tmp_path, *overrides)
    assert (len(read_curves(run)), run.weights.read_bytes()) == (6, weights)
    assert json.loads(skyablate("runs", "--store", tmp_path, "--json").out)[0]["epochs_done"] == 6


@pytest.mark.slow
def test_lightnings_own_callbacks_work_and_their_state_resumes(skyablate, tmp_path):
    callbacks = [
        "+callbacks.best={_target_:pytorch_lightning.callbacks.ModelCheckpoint,monitor:val/map50,filename:best}",
        "+callbacks.stop={_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:train/loss_epoch}",
        "+callbacks.lr={_target_:pytorch_lightning.callbacks.LearningRateMonitor,logging_interval:step}",
        "+callbacks.state._target_=user_callbacks.NumpyState",
    ]
    overrides = [*callbacks, "epochs=3", "validations=2", "logger=csv", "trainer.log_every_n_steps=1"]
    run, _ = run_training(skyablate, tmp_path, *overrides)
    assert len(list(run.path.rglob("best.ckpt"))) == 1
    rows = list(csv.DictReader(next(run.path.glob("csv/*/metrics.csv")).read_text().splitlines()))
    monitored, logged = ([float(row[key]) for row in rows if row[key]] for key in ("lr-AdamW/pg1", "lr"))
    assert monitored[:2] == pytest.approx(logged[:2]) == [0, 0.01 / 20]
    run.result.unlink()
    assert "Resuming after epoch 3" in run_training(skyablate, tmp_path, *overrides)[1].err


@pytest.mark.slow
def test_overfit_batches_repeats_the_same_batch(skyablate, tmp_path):
    overrides = ["trainer.overfit_batches=1", "optimizer.lr=0", "logger=none"]
    assert skyablate("train", *TINY, *overrides, f"store={tmp_path}").status == 0
    first, second = csv.DictReader(next(tmp_path.glob("debug/*/curves.csv")).read_text().splitlines())
    assert first["box_loss"] == second["box_loss"]


@pytest.mark.parametrize(
    "override", ["trainer.fast_dev_run=true", "trainer.limit_val_batches=1", "trainer.max_steps=1"]
)
@pytest.mark.slow
def test_debugging_run_is_never_stored_as_finished(skyablate, tmp_path, override):
    for _ in range(2):
        result = skyablate("train", *TINY, override, f"store={tmp_path}")
        assert (result.status, "Training on cpu" in result.err, "Resuming" in result.err) == (0, True, False)
    (log,) = tmp_path.glob("debug/*/train.log")
    assert ("map50" in log.read_text()) == ("max_steps" not in override)
    assert (list_runs(tmp_path), list(tmp_path.rglob("result.json"))) == ([], [])


@pytest.mark.slow
def test_stateful_loss_is_trained_checkpointed_and_untouched_by_validation(skyablate, tmp_path):
    conf = write_faulty_option(tmp_path / "conf", "killed", "SIGKILL", step=4, unless_exists=tmp_path / "killed")
    overrides = ["epochs=3", "loss._target_=faulty_parts.RunningMeanLoss", "attention=killed", "--config-dir", conf]
    assert skyablate("train", *TINY, "logger=none", *overrides, f"store={tmp_path / 'a'}").status == 1
    resumed, result = run_training(skyablate, tmp_path / "a", *overrides)
    uninterrupted, _ = run_training(skyablate, tmp_path / "b", *overrides, "validations=1")
    assert "Resuming after epoch 1" in result.err
    assert resumed.weights.read_bytes() == uninterrupted.weights.read_bytes()
    state = torch.load(resumed.checkpoint, weights_only=True)["state_dict"]
    assert (state["criterion.box_loss.step_count"], state["criterion.box_loss.gain"] < 1) == (6, True)


@pytest.mark.slow
def test_fp16_skips_an_update_that_overflows_and_halves_the_loss_scale(skyablate, tmp_path):
    run, _ = run_training(
        skyablate, tmp_path, "precision=fp16", "schedule.images_per_update=4", USER_CALLBACK, "epochs=1"
    )
    checkpoint = torch.load(run.checkpoint, weights_only=True)
    assert (checkpoint["global_step"], checkpoint["grad_scaler"]["scale"]) == (1, 512)
    assert all(tensor.isfinite().all() for tensor in checkpoint["state_dict"].values())


def test_select_fraction_gives_nested_subsets_in_the_original_order():
    split = read_split(compose_settings(*TINY), "train")
    names = [[record.name for record in select_fraction(split, size).records] for size in (0.01, 0.25, 0.5, 1)]
    assert [len(subset) for subset in names] == [1, 2, 4, 8]
    assert set(names[0]) < set(names[1]) < set(names[2])
    assert names[2] == sorted(names[2]) != names[3][:4]


def test_data_fraction_reduces_only_the_training_images_and_alike_for_all_seeds():
    jobs = Planner(Composer()).plan_sweep([*TINY, "data.fraction=0.5,1.0", "seed=0,1"], multirun=True).jobs
    assert [(len(job.train.records), len(job.scored.records)) for job in jobs] == [(4, 4), (4, 4), (8, 4), (8, 4)]
    assert jobs[0].inputs == jobs[1].inputs != jobs[2].inputs
