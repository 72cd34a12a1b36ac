import gc
import io
import os
import runpy
import signal
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
from filelock import FileLock

# Compiled kernels outlive the private cache below. Numba reads this when it is imported.
os.environ.setdefault("NUMBA_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "kernels"))

from skyablate.cli.main import main
from skyablate.runs.store import list_runs
from skyablate.utils.processes import disable_telemetry, start_server
from support import TINY

# Test modules import albumentations, W&B and ONNX Runtime without an entry point.
disable_telemetry()

REAL_DATA = Path(os.environ.get("SKYABLATE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


def pytest_collection_finish():
    # Every full collection would otherwise traverse the million objects that the imports have created.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_data") and not REAL_DATA.is_dir():
        pytest.skip(f"no real data in {REAL_DATA}")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def real_data():
    return REAL_DATA


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Keep the tests away from the developer's cache and W&B login."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("SKYABLATE_CACHE", str(home / "cache"))
        patch.setenv("NETRC", str(home / "netrc"))
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(home / "wandb"))
        yield


@pytest.fixture(scope="session", autouse=True)
def fork_server(request, isolated_environment):
    """Start the server before any test does: one that is started without a preload makes every job import torch."""
    if any("skyablate" in item.fixturenames for item in request.session.items):
        start_server(partial(runpy.run_path, str(Path(__file__).with_name("server_preload.py"))))


@dataclass
class CliResult:
    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def skyablate(fork_server):
    """Runs the command in this process, so that all tests share one server to fork their jobs from."""

    def run_command(*arguments):
        status, out, err = 0, io.StringIO(), io.StringIO()
        handler = signal.getsignal(signal.SIGTERM)
        with redirect_stdout(out), redirect_stderr(err):
            try:
                main([str(argument) for argument in arguments])
            except SystemExit as system_exit:
                status = system_exit.code
        signal.signal(signal.SIGTERM, handler)
        return CliResult(status, out.getvalue(), err.getvalue())

    return run_command


@pytest.fixture(scope="session")
def finished_run(skyablate, tmp_path_factory):
    """One tiny run on the demo, for tests that only read it."""
    store = tmp_path_factory.mktemp("store")
    result = skyablate("train", *TINY, "epochs=3", f"store={store}")
    assert result.status == 0, result.err
    (run,) = list_runs(store)
    return run


@pytest.fixture(scope="session")
def trained_run(skyablate, tmp_path_factory, worker_id):
    """The directory of a run that detects objects. All xdist workers share it, so tests must only read it."""
    base_directory = tmp_path_factory.getbasetemp()
    store = (base_directory if worker_id == "master" else base_directory.parent) / "trained_store"
    with FileLock(store.with_suffix(".lock")):
        assert skyablate("train", "epochs=4", "data.scenes.val=3", "validations=1", f"store={store}").status == 0
    return next(store.glob("*/result.json")).parent
