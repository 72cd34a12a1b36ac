"""`skyablate.train` and `skyablate.run_study`, called from scripts, a REPL and a notebook."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
from hydra import compose, initialize_config_dir

import skyablate as package
from faulty_parts import write_faulty_option
from skyablate.errors import SkyablateError
from skyablate.utils.processes import TELEMETRY_VARIABLES
from support import TINY

pytestmark = pytest.mark.usefixtures("skyablate")

UNGUARDED_SCRIPT = f"""
import multiprocessing, os, signal, sys
print("script started")
import skyablate
from skyablate.utils.processes import disable_telemetry

multiprocessing.set_start_method(START_METHOD, force=True)
def get_state():
    return multiprocessing.get_start_method(allow_none=True), dict(os.environ), signal.getsignal(signal.SIGTERM)

train = skyablate.train
disable_telemetry()
state = get_state()
runs = [train(*{TINY}, f"seed={{seed}}") for seed in (0, 1)]
print(get_state() == state, "torch" in sys.modules, [(run.directory / "result.json").is_file() for run in runs])
"""


@pytest.mark.slow
def test_train_returns_a_run_that_load_opens(tmp_path):
    run = package.train(*TINY, f"store={tmp_path}")
    assert run.directory == tmp_path / run.id
    assert run.scores["parameters"] == run.result["parameters"] > 0
    assert len(package.load(run, confidence=0)(np.zeros((64, 64, 3), np.uint8))) > 0
    assert package.train(*TINY, f"store={tmp_path}") == run


@pytest.mark.slow
def test_train_raises_if_the_run_fails(tmp_path):
    config_dir = write_faulty_option(tmp_path, "raising", "raise", step=2)
    with pytest.raises(SkyablateError, match=r"injected fault.*train\.log"):
        package.train(*TINY, "attention=raising", f"store={tmp_path / 'runs'}", config_dirs=[config_dir])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+attention._target_=__main__.Mine", r"__main__\.Mine is defined in the calling script"),
        (["epochs=1"], "must be a string"),
    ],
)
def test_train_rejects_invalid_overrides(tmp_path, override, message):
    with pytest.raises(SkyablateError, match=message):
        package.train(*TINY, override, f"store={tmp_path}")


@pytest.mark.slow
def test_train_preserves_callers_hydra_instance(finished_run, tmp_path):
    shutil.copytree(finished_run.path, tmp_path / finished_run.id)
    (tmp_path / "app.yaml").write_text("answer: 42")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert package.train(*TINY, "epochs=3", f"store={tmp_path}").id == finished_run.id
        assert compose("app").answer == 42


@pytest.mark.slow
def test_run_study_averages_seeds_and_marks_failed_runs(tmp_path):
    config_dir = write_faulty_option(tmp_path, "raising", "raise", step=2)
    rows = [{"name": "<baseline>"}, {"name": "broken", "overrides": ["attention=raising"]}]
    study = package.run_study({"rows": rows}, *TINY, "seeds=2", f"store={tmp_path / 'runs'}", config_dirs=[config_dir])
    baseline, broken = study.rows.values()
    assert [run.seed for run in baseline.runs] == [0, 1]
    seconds = [run.scores["train_seconds"] for run in baseline.runs]
    assert baseline.scores["train_seconds"] == pytest.approx(sum(seconds) / 2)
    assert (broken.scores, study.failed_runs) == ({}, broken.runs)
    assert "injected fault" in broken.runs[0].failure
    assert "0/2" in str(study)
    assert "&lt;baseline&gt;" in study._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize(("start_method", "python_arguments"), [(None, ["script.py"]), ("spawn", ["-i"])])
def test_train_leaves_an_unguarded_script_or_repl_unchanged(tmp_path, start_method, python_arguments):
    script = UNGUARDED_SCRIPT.replace("START_METHOD", repr(start_method))
    (tmp_path / "script.py").write_text(script)
    command = [sys.executable, *python_arguments]
    process = subprocess.run(command, input=script, cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout == "script started\nTrue False [True, True]\n", process.stderr
    assert "script started" not in process.stderr


@pytest.mark.slow
def test_run_study_displays_its_table_in_a_notebook(tmp_path, monkeypatch):
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import run_kernel

    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    cell = f"import skyablate\nskyablate.run_study({{'rows': [{{'name': 'baseline'}}]}}, *{TINY})"
    messages = []
    with run_kernel(cwd=tmp_path) as client:
        execute_reply = client.execute_interactive(cell, output_hook=messages.append, timeout=300)["content"]
    assert execute_reply["status"] == "ok", execute_reply
    (data,) = [message["content"]["data"] for message in messages if "data" in message["content"]]
    assert "mAP50" in data["text/html"]
    progress = "".join(message["content"]["text"] for message in messages if message["msg_type"] == "stream")
    assert "0 finished, 1 to train" in progress
    assert "\x1b[" not in progress


@pytest.mark.slow
def test_import_loads_no_submodule_and_sets_no_variable():
    code = "import os, sys; before = dict(os.environ); import skyablate; print(os.environ == before, *sys.modules)"
    environment = {name: value for name, value in os.environ.items() if name not in TELEMETRY_VARIABLES}
    is_unchanged, *modules = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split()
    assert is_unchanged == "True"
    assert not [name for name in modules if name.startswith(("skyablate.", "hydra."))]


@pytest.mark.parametrize("entry_point", ["api", "cli"])
def test_entry_point_disables_telemetry(skyablate, monkeypatch, entry_point):
    for name in TELEMETRY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    if entry_point == "cli":
        skyablate("options")
    else:
        with pytest.raises(SkyablateError, match="key=value"):
            package.train("invalid")
    assert TELEMETRY_VARIABLES.items() <= os.environ.items()


def test_version_flag_prints_the_installed_version(skyablate):
    assert skyablate("--version").out == f"skyablate {version('skyablate')}\n"
    assert package.__version__ == version("skyablate")
