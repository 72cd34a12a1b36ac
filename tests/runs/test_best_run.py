import shutil
from pathlib import Path

import pytest

from skyablate.errors import SkyablateError
from skyablate.inference.loading import resolve_for_prediction
from skyablate.runs.run_directory import RunDirectory

FORMAT_1_RUN = next((Path(__file__).parents[1] / "fixtures" / "format_1" / "store").glob("*/config.yaml")).parent


def test_best_skips_a_run_without_weights_once_it_has_a_replacement(tmp_path, capsys):
    damaged = RunDirectory(shutil.copytree(FORMAT_1_RUN, tmp_path / "damaged"))
    damaged.weights.unlink()
    damaged.write_result(damaged.read_result() | {"map50": 0.9})
    with pytest.raises(SkyablateError, match=r"weights\.safetensors is missing.*another run id.*use the new run"):
        resolve_for_prediction("best", tmp_path, [], None)
    replacement = shutil.copytree(FORMAT_1_RUN, tmp_path / "replacement")
    assert resolve_for_prediction("best", tmp_path, [], None).path == replacement
    assert "missing or damaged: damaged" in capsys.readouterr().err
