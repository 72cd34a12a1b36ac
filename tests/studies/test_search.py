"""`hydra/sweeper=optuna`. Most tests replace training with a stub whose score is a function of the learning rate."""

import math
import shlex

import optuna
import pytest

from faulty_parts import write_faulty_option
from skyablate.errors import SkyablateError
from skyablate.runs.store import list_runs
from skyablate.studies.manifest import find_searches, read_search
from support import TINY

SEARCH = ("train", "-m", "hydra/sweeper=optuna", *TINY)
LR_SPACE = "optimizer.lr=tag(log,interval(0.0001,0.1))"


class TrainingStub:
    """Scores best at a learning rate of 0.003, and diverges above 0.03."""

    def __init__(self):
        self.batches, self.max_batch_count = [], math.inf

    def preflight_jobs(self, jobs, launcher, reporter):
        if any(job.settings.batch_size == 64 for job in jobs):
            raise SkyablateError("batch_size=64 does not fit.")
        return launcher

    def train_jobs(self, jobs, launcher, reporter):
        if len(self.batches) >= self.max_batch_count:
            raise KeyboardInterrupt
        self.batches.append([job.run.id for job in jobs])
        for job in jobs:
            job.run.prepare_attempt(job.settings)
            if (lr := job.settings.optimizer["lr"]) > 0.03:
                job.run.failure.write_text("the loss is NaN.\n")
            else:
                score = 1 / (1 + abs(math.log(lr / 0.003)))
                job.run.write_result({"map50": score, "miss_rate": 1 - score})


@pytest.fixture
def training_stub(monkeypatch):
    stub = TrainingStub()
    monkeypatch.setattr("skyablate.studies.runner.preflight_jobs", stub.preflight_jobs)
    monkeypatch.setattr("skyablate.studies.runner.train_jobs", stub.train_jobs)
    return stub


def read_record(store):
    (path,) = find_searches(store).values()
    return read_search(path)


@pytest.mark.slow
def test_search_trains_ordinary_runs_and_continues_after_divergence(skyablate, tmp_path):
    config_dir, store = write_faulty_option(tmp_path / "conf", "diverging", "nan", step=2), tmp_path / "my runs"
    arguments = ["attention=choice(none,diverging)", "hydra/sweeper/sampler=random", "hydra.sweeper.n_trials=4"]
    result = skyablate(*SEARCH, *arguments, "--config-dir", config_dir, f"store={store}")
    assert result.status == 0, result.err
    assert sorted(run.get_state() for run in list_runs(store)) == ["failed", "finished"]

    _, *best_command = shlex.split(result.out.splitlines()[-1])
    assert best_command[-1] == "attention=none"
    report = skyablate("report", "--store", store)
    assert report.out.strip() == result.out.strip()
    assert "no difference is tested" in " ".join(report.out.split())
    assert not (store / "studies").exists()

    assert "1 finished, 0 to train" in skyablate(*best_command).err


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["tpe", "cmaes", "nsgaii"])
def test_search_resumes_with_the_same_trials(skyablate, training_stub, tmp_path, sampler):
    arguments = [*SEARCH, "optimizer.lr=tag(log,interval(0.0001,0.01))", "schedule.hold=interval(0,0.5)"]
    arguments += [f"hydra/sweeper/sampler={sampler}", "hydra.sweeper.n_trials=6"]
    arguments += ["hydra.sweeper.sampler.n_startup_trials=2"] * (sampler == "tpe")
    assert skyablate(*arguments, f"store={tmp_path / 'uninterrupted'}").status == 0
    expected_batches, training_stub.batches, training_stub.max_batch_count = training_stub.batches, [], 2
    assert [len(batch) for batch in expected_batches] == [2, 2, 2]

    assert skyablate(*arguments, f"store={tmp_path / 'interrupted'}").status == 130
    training_stub.max_batch_count = math.inf
    assert skyablate(*arguments, f"store={tmp_path / 'interrupted'}").status == 0
    assert training_stub.batches == expected_batches


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["map50", "miss_rate"])
def test_search_optimizes_in_the_direction_of_its_objective(skyablate, training_stub, tmp_path, monkeypatch, objective):
    studies, create_study = [], optuna.create_study

    def create_and_record_study(**arguments):
        studies.append(create_study(**arguments))
        return studies[-1]

    monkeypatch.setattr(optuna, "create_study", create_and_record_study)
    arguments = [LR_SPACE, f"objective={objective}", "hydra.sweeper.n_trials=10", f"store={tmp_path}"]
    assert skyablate(*SEARCH, *arguments).status == 0
    record = read_record(tmp_path)
    distances = [abs(math.log(float(trial.overrides[0].partition("=")[2]) / 0.003)) for trial in record.trials]
    assert record.best_index == studies[0].best_trial.number == distances.index(min(distances))
    assert any(trial.failure for trial in record.trials)


@pytest.mark.slow
def test_search_continues_after_rejected_trials(skyablate, training_stub, tmp_path):
    arguments = ["batch_size=choice(0,4,64)", "hydra.sweeper.n_trials=10", f"store={tmp_path}"]
    assert skyablate(*SEARCH, *arguments).status == 0
    is_rejected = {trial.overrides[0]: trial.run_id is None for trial in read_record(tmp_path).trials}
    assert is_rejected == {"batch_size=0": True, "batch_size=4": False, "batch_size=64": True}
    assert len(training_stub.batches) == 1


def test_search_has_no_best_trial_if_all_fail(skyablate, training_stub, tmp_path):
    result = skyablate(*SEARCH, "optimizer.lr=interval(0.5,1)", "hydra.sweeper.n_trials=2", f"store={tmp_path}")
    assert result.status == 1
    assert "no best trial" in result.out


@pytest.mark.slow
def test_search_reads_params_from_a_sweeper_config(skyablate, training_stub, tmp_path):
    (tmp_path / "hydra/sweeper").mkdir(parents=True)
    params = "  optimizer.lr: interval(0.001, 0.01)\n  epochs: range(5, 9)\n  scoring.voting_iou: null,0.5\n"
    (tmp_path / "hydra/sweeper/mine.yaml").write_text(f"defaults: [optuna]\nn_trials: 3\nparams:\n{params}")
    result = skyablate("train", "-m", "hydra/sweeper=mine", *TINY, "--config-dir", tmp_path, f"store={tmp_path}")
    assert result.status == 0, result.err
    settings = [run.read_settings() for run in list_runs(tmp_path)]
    assert len({run_settings.optimizer["lr"] for run_settings in settings}) == 3
    assert {run_settings.epochs for run_settings in settings} == {2}


@pytest.mark.slow
@pytest.mark.parametrize(
    "params",
    [
        "+hydra.sweeper.params={optimizer.lr:'interval(0.001,0.01)'}",
        "+hydra.sweeper.params.optimizer.lr='interval(0.001,0.01)'",
    ],
)
def test_search_reads_params_from_the_command_line(skyablate, training_stub, tmp_path, params):
    result = skyablate(*SEARCH, params, "hydra.sweeper.n_trials=2", f"store={tmp_path}")
    assert result.status == 0, result.err
    assert len(list_runs(tmp_path)) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "search space is empty"),
        ([LR_SPACE, "split=test"], "val only"),
        ([LR_SPACE, "seed=0,1"], "not a hyperparameter"),
        ([LR_SPACE, "data.scenes.val=range(2,9)", "hydra.sweeper.n_jobs=6"], "other val data"),
        ([LR_SPACE, "trainer.fast_dev_run=true"], "debugging run"),
        ([LR_SPACE, "objective=speed"], "must be one of"),
        ([LR_SPACE, "hydra.sweeper.direction=minimize"], "contradicts objective=map50"),
        ([LR_SPACE, "hydra.sweeper.n_jobs=0"], "n_jobs=0"),
        ([LR_SPACE, "hydra.sweeper.n_trials=many"], "many"),
        ([LR_SPACE, "hydra.sweeper.storage=trials.db"], "storage is not supported"),
        ([LR_SPACE, "hydra/sweeper/sampler=grid"], "has no seed"),
        (["optimizer.rl=interval(0.001,0.1)"], "no key 'optimizer.rl'"),
        (["optimizer.lr=tag(log,interval(0,0.1))"], "not a valid search space"),
        (["neck=glob(*)"], "not glob or shuffle"),
    ],
)
def test_search_rejects_invalid_input(skyablate, training_stub, tmp_path, overrides, message):
    result = skyablate(*SEARCH, *overrides, f"store={tmp_path}")
    assert result.status == 2
    assert message in result.err
    assert not training_stub.batches


def test_search_needs_multirun(skyablate):
    for command in (["train"], ["study", "lsa_ablation"]):
        assert "skyablate train -m hydra/sweeper=optuna" in skyablate(*command, "hydra/sweeper=optuna").err


def test_search_without_the_extra_names_the_install_command(skyablate, monkeypatch):
    monkeypatch.setattr("skyablate.studies.search.PLUGIN_PACKAGE", "hydra_plugins.not_installed")
    assert "pip install '.[optuna]'" in skyablate(*SEARCH, LR_SPACE).err
