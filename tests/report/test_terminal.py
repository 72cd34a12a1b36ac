import re

import pytest
from rich.cells import cell_len
from rich.console import Console

from report_cases import FAILURE_MESSAGE, FOUR_SCENES, ROW_NAMES
from skyablate.report.study_views import render_comparison
from skyablate.studies.study import load_studies
from synthetic_store import make_study, write_store


def render_to_text(renderable, width):
    console = Console(width=width, color_system=None)
    with console.capture() as capture:
        console.print(renderable)
    return capture.get()


def extract_numbers(text):
    return sorted(re.findall(r"\d+\.\d+", text.partition("± is the")[0]))


@pytest.fixture(scope="module")
def comparison(edge_case_study):
    return render_comparison(edge_case_study.store, edge_case_study.manifest)


@pytest.mark.parametrize("width", [100, 80, 60])
def test_comparison_truncates_no_number_in_a_narrow_terminal(comparison, width):
    text = render_to_text(comparison, width)
    assert max(map(cell_len, text.splitlines())) <= width
    assert len(extract_numbers(text)) > 80
    assert extract_numbers(text) == extract_numbers(render_to_text(comparison, 200))


def test_comparison_prints_names_and_failures_verbatim(comparison):
    lines = render_to_text(comparison, 200).splitlines()
    assert all(any(line.startswith(name) for line in lines) for name in ROW_NAMES)
    assert any(FAILURE_MESSAGE in line for line in lines)


def test_comparison_of_three_seeds_fits_one_table_in_100_columns(tmp_path):
    names = [row.name for row in load_studies(["lsa_ablation"])[0].rows[:4]]
    results = {name: {"gflops": 0.071} for name in names}
    manifest = write_store(tmp_path, make_study(names), results=results, overrides=FOUR_SCENES)
    lines = render_to_text(render_comparison(tmp_path, manifest), 100).splitlines()
    (heading,) = (line for line in lines if line.startswith("Row"))
    assert heading.split()[-1] == "FPS"
