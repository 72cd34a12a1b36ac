"""The installed wheel as an entry point."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from skyablate.runs.store import list_runs
from support import TINY

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]


def test_wheel_trains_outside_the_checkout(tmp_path):
    site = tmp_path / "site"
    offline_flags = ["--no-deps", "--no-build-isolation", "--no-index", "--quiet"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline_flags, "--target", site, CHECKOUT], check=True)
    assert not (site / "src").exists()
    (site / "skyablate" / "conf" / "scale" / "only_here.yaml").write_text("width: 0.5\ndepth: 0.33\n")
    assert (site / "skyablate" / "report" / "templates" / "report.html").is_file()
    assert (site / "skyablate" / "experiments" / "lsa_ablation.yaml").is_file()

    command = [sys.executable, site / "bin" / "skyablate", "train", *TINY, "scale=only_here"]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)}, check=True)
    assert [run.get_state() for run in list_runs(tmp_path / "runs")] == ["finished"]
