import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest

from skyablate.runs import provenance
from skyablate.runs.result import StoredResult
from skyablate.utils import files

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("name", "is_hashed"),
    [
        ("config/schema.py", True),
        ("utils/device.py", True),
        ("records.py", True),
        ("new.py", True),
        ("cli/new.py", False),
    ],
)
def test_hash_result_code_covers_all_but_the_excluded_sources(tmp_path, monkeypatch, name, is_hashed):
    for source in ("config/schema.py", "utils/device.py", "records.py", "cli/main.py"):
        (tmp_path / source).parent.mkdir(exist_ok=True)
        shutil.copy(files.PACKAGE_DIRECTORY / source, tmp_path / source)
    for module in (files, provenance):
        monkeypatch.setattr(module, "PACKAGE_DIRECTORY", tmp_path)
    digest = provenance.hash_result_code()
    (tmp_path / name).write_text("EDITED = True")
    assert (provenance.hash_result_code() != digest) == is_hashed


@pytest.mark.slow
def test_stored_result_round_trips_result_json(finished_run):
    result = finished_run.read_result()
    del result["format_version"]
    assert StoredResult(**result).to_dict() == result


@pytest.mark.slow
def test_provenance_records_libraries_and_hardware(finished_run):
    (attempt,) = finished_run.read_result()["provenance"]
    assert attempt["versions"]["torch"] == version("torch")
    assert "threads" in attempt["device"]
    assert list(attempt["code"]) == ["skyablate"]


@pytest.mark.slow
@pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="not a git checkout")
def test_provenance_records_commit_and_dirty_flag(finished_run):
    def run_git(*arguments):
        return subprocess.run(["git", *arguments], cwd=CHECKOUT, capture_output=True, text=True).stdout.strip()

    (attempt,) = finished_run.read_result()["provenance"]
    assert (attempt["commit"], attempt["dirty"]) == (run_git("rev-parse", "HEAD"), bool(run_git("status", "--short")))
