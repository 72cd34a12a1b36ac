import hashlib
import json
import shutil
import sys

import pytest

from skyablate import load
from skyablate.config.user_code import collect_user_modules, hash_modules
from skyablate.data.preprocessing import Preprocessor
from skyablate.errors import SkyablateError
from skyablate.runs.job import JobFactory
from skyablate.runs.run_code import select_code, select_run_code, store_code
from skyablate.runs.run_directory import RunDirectory
from skyablate.runs.run_id import compute_run_id
from skyablate.runs.store import list_runs
from skyablate.studies.manifest import manifests_in
from skyablate.studies.measurements import Measurements, select_split
from skyablate.utils.progress import Reporter
from support import TINY, compose_settings

GATE_SOURCE = """
from torch import nn
from my_gain import GAIN

class Gate(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gain = GAIN

    def forward(self, x):
        return x * self.gain
"""
GATE = "+attention._target_=my_gate.Gate"


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    def write_module(name, source):
        path = tmp_path / "project" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
        return path

    monkeypatch.syspath_prepend(write_module("my_gate.py", GATE_SOURCE).parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write_module("my_gain.py", "GAIN = 0.5\n")
    yield write_module
    select_code([], None)
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


@pytest.fixture
def make_job(tmp_path):
    factory = JobFactory()
    return lambda *overrides: factory(
        "", "", compose_settings(*TINY, *overrides).model_copy(update={"store": str(tmp_path)})
    )


def test_collect_user_modules_follows_imports_without_executing(write_module):
    write_module("my_package/__init__.py", "raise SystemExit")
    write_module("my_package/unused.py", "")
    write_module("my_package/util.py", "import json, yaml, missing_module\nimport_module('my_gain')")
    write_module("my_package/parts/sibling.py", "")
    write_module("my_package/parts/neck.py", "import sibling\ndef build():\n    from .. import util")
    modules = collect_user_modules(["my_package.parts.neck.Neck.create", "yaml.load", "skyablate.nn.Slot"])
    assert [module.relative_path.as_posix() for module in modules.values()] == [
        "my_gain.py",
        *(f"my_package/{name}.py" for name in ("__init__", "parts/neck", "parts/sibling", "util")),
    ]


@pytest.mark.parametrize(
    ("source", "is_same"),
    [
        ('"""Doc."""\n\ndef f( x ):  # note\r\n\t"""Doc."""\n\treturn (x * 0.50,\n "a")', True),
        ("def f(x): return x * 0.25, 'a'", False),
        ("def f(x): return x + 0.5, 'a'", False),
        ("def f(x): return x * 0.5, 'b'", False),
        ("def f(x): return x * 0.5, 'a', None", False),
    ],
)
def test_hash_modules_ignores_only_comments_and_formatting(write_module, source, is_same):
    digests = set()
    for text in ("def f(x): return x * 0.5, 'a'", source):
        write_module("my_part.py", text)
        digests.add(hash_modules(collect_user_modules(["my_part.f"])))
    assert (len(digests) == 1) == is_same


def test_collect_user_modules_names_syntax_error(write_module):
    write_module("my_gain.py", "\nGAIN = (")
    with pytest.raises(SkyablateError, match=r"my_gain\.py, line 2 is not valid Python"):
        collect_user_modules(["my_gate.Gate"])


@pytest.mark.parametrize(
    ("override", "is_hashed"),
    [
        (GATE, True),
        ("+augment.transforms.either={_target_:albumentations.OneOf,transforms:[{_target_:my_gate.Gate}]}", True),
        ("+callbacks.mine={_target_:my_gate.Gate}", True),
        ("+callbacks.mine={_target_:my_gate.Gate,observer:true}", False),
        ("+logger.mine={_target_:my_gate.Gate}", False),
        ("attention=se", False),
    ],
)
def test_job_factory_changes_id_of_just_the_runs_that_use_edited_code(write_module, make_job, override, is_hashed):
    run = make_job(override).run
    write_module("my_gain.py", "GAIN = 0.25\n")
    assert (make_job(override).run != run) == is_hashed


def test_preprocessor_cache_key_depends_on_imported_module(write_module):
    write_module("my_filter.py", "import my_gain\ndef build(): return abs")
    settings = compose_settings("+preprocess._target_=my_filter.build")
    key = Preprocessor(settings).cache_key
    write_module("my_gain.py", "GAIN = 0.25\n")
    assert Preprocessor(settings).cache_key != key


def test_store_code_refuses_edit_after_planning(write_module, make_job):
    job = make_job(GATE)
    write_module("my_gain.py", "GAIN = 0.25\n")
    with pytest.raises(SkyablateError, match=r"my_gain\.py changed while this job was queued"):
        store_code(job.run, job.settings, job.user_modules)


def test_job_factory_refuses_edit_of_module_imported_by_computed_name(write_module, make_job):
    write_module("my_gate.py", "import importlib\nimportlib.import_module('my_' + 'gain')")
    job = make_job(GATE)
    __import__("my_gate")
    job.run.provenance.write_text(
        json.dumps([{"precision": "fp16", **store_code(job.run, job.settings, job.user_modules)}])
    )
    job.run.checkpoint.touch()
    write_module("my_gain.py", "GAIN = 0.25\n")
    with pytest.raises(SkyablateError, match=r"my_gain\.py differs"):
        make_job(GATE)


def test_digests_of_0_3_1_decide_reuse_and_prediction(write_module, make_job, tmp_path):
    job = make_job(GATE)
    inputs = {key: digest for key, digest in job.inputs.items() if key != "code"}
    run = RunDirectory(tmp_path / compute_run_id(job.settings, inputs))
    run.write_settings(job.settings)
    run.checkpoint.touch()
    code = {
        f"/moved/{name}.py": hashlib.sha256(module.content).hexdigest() for name, module in job.user_modules.items()
    }
    run.provenance.write_text(json.dumps([{"code": code, "precision": job.settings.precision}]))
    assert make_job(GATE).run == run
    select_run_code(run, ["my_gate.Gate"], "checked")
    write_module("my_gain.py", "GAIN = 0.25\n")
    assert make_job(GATE).run != run
    with pytest.raises(SkyablateError, match=r"my_gain\.py differs .* Restore it, or add code=current"):
        select_run_code(run, ["my_gate.Gate"], "checked")


def test_report_command_takes_the_code_key_that_its_errors_advise(skyablate, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("skyablate.cli.report._print_study_reports", lambda *arguments: calls.append(arguments[1:]))
    assert skyablate("report", "name", "code=stored", "--split", "test", "--store", tmp_path).status == 0
    assert calls == [(["name"], "test", [], True)]
    result = skyablate("report", "code=current", "--store", tmp_path)
    assert (result.status, "Use code=stored" in " ".join(result.err.split())) == (2, True)


@pytest.mark.slow
def test_stored_run_uses_other_code_only_on_request(skyablate, write_module, make_job, tmp_path):
    def load_gain(*overrides):
        modules = load(run.path, *overrides).backend.network.modules()
        return next(module.gain for module in modules if type(module).__name__ == "Gate")

    store = tmp_path / "store"
    result = skyablate("train", *TINY, GATE, "epochs=1", "logger=none", f"store={store}")
    assert result.status == 0, result.err
    (run,) = list_runs(store)
    write_module("my_gain.py", "GAIN = 0.50  # a comment\n")
    assert load_gain() == 0.5

    write_module("my_gain.py", "GAIN = 0.25\n")
    run.write_settings(run.read_settings().model_copy(update={"code": "stored"}))
    for command in (
        ["eval", run.path],
        ["export", run.path, "--out", tmp_path / "model.onnx"],
        ["train", *TINY, f"weights={run.path}", f"store={store}"],
    ):
        result = skyablate(*command)
        assert (result.status, "my_gain.py differs" in result.err, "code=stored" in result.err) == (2, True, True)
    assert [load_gain(f"code={source}") for source in ("current", "stored", "current")] == [0.25, 0.5, 0.25]
    manifests = select_split(store, manifests_in(store), "test")
    assert "my_gain.py differs" in Measurements(store, manifests).run_pending(Reporter())[run.id]
    assert Measurements(store, manifests, use_stored_code=True).run_pending(Reporter()) == {}
    assert make_job(GATE, f"weights={run.path}", "code=stored").inputs["code"] == run.read_result()["inputs"]["code"]

    shutil.rmtree(tmp_path / "project")
    with pytest.raises(SkyablateError, match=r"needs the module my_gate.* code=stored"):
        load_gain()
    assert load_gain("code=stored") == 0.5
