import re
import subprocess
import sys
from pathlib import Path

import pytest

from skyablate.config.groups import GROUP_DESCRIPTIONS, find_options

CHECKOUT = Path(__file__).parents[2]


def test_train_help_lists_groups_with_default_first(skyablate):
    output = skyablate("train", "--help").out
    assert re.search(r"attention +The attention module +none cbam ", output)
    assert {option for options in find_options().values() for option in options} <= set(output.split())
    assert set(GROUP_DESCRIPTIONS) == set(find_options())


def test_study_help_lists_builtin_studies(skyablate):
    assert re.search(r"lsa_resolution +LSA_YOLO, table 2", skyablate("study", "--help").out)


@pytest.mark.slow
def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "src.train", "--help"]
    imported_modules = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=True).stderr.split()
    assert "typer" in imported_modules
    assert not {"torch", "numpy", "hydra", "matplotlib"} & set(imported_modules)


def test_options_shows_description_and_keys(skyablate, tmp_path):
    (tmp_path / "attention").mkdir()
    (tmp_path / "attention" / "mine.yaml").write_text("# My [red]gate[/].\n_target_: a.B\nsizes: [3, 5]\n", "utf-8-sig")
    output = skyablate("options", "attention", "--config-dir", tmp_path).out
    assert re.search(r"mine +My \[red\]gate\[/\]\.\s+attention\.sizes=\[3,5\]\s", output)
    assert re.search(r"lsa_yolo +LSA_YOLO: .*\s+scale=s block=lmfem", skyablate("options", "model").out)


def test_options_reports_unknown_group_and_invalid_yaml(skyablate, tmp_path):
    assert "Did you mean 'neck'?" in skyablate("options", "nek").err
    (tmp_path / "neck").mkdir()
    (tmp_path / "neck" / "mine.yaml").write_text("a: [")
    assert "mine.yaml is not valid YAML" in skyablate("options", "neck", "--config-dir", tmp_path).err
