"""The script that copies a report's tables and plots into the manual."""

import runpy
import shutil
from pathlib import Path

import pytest

from skyablate.errors import SkyablateError

fill_page = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "results_page.py")["update_page"]


def write_page(directory, parts):
    page = directory / "results.md"
    page.write_text(f"Before.\n\n<!-- small: {parts} -->\nStale.\n<!-- end -->\n\nAfter.\n")
    return page


def test_fill_page_inserts_tables_and_plots_and_keeps_the_prose(demo_report, tmp_path):
    page = write_page(tmp_path, "answer results forest.png conditions")
    fill_page(page, demo_report.store)
    text = page.read_text("utf-8")
    table = [line for line in text.splitlines() if line.startswith("|")]
    assert len(table) == 4
    assert "\n".join(table) in (demo_report.directory / "report.md").read_text("utf-8")
    assert (text[:7], text[-7:], "Stale" in text, "DEMO" in text) == ("Before.", "After.\n", False, True)
    assert "(images/results/small-forest.png)" in text
    copied_plot = tmp_path / "images/results/small-forest.png"
    assert copied_plot.read_bytes() == (demo_report.directory / "pictures/forest.png").read_bytes()
    fill_page(page, demo_report.store)
    assert page.read_text("utf-8") == text


def test_fill_page_does_not_copy_a_dataset_image(demo_report, tmp_path):
    image_path = next((demo_report.directory / "pictures").glob("side_by_side*"))
    page = write_page(tmp_path, image_path.name)
    with pytest.raises(SkyablateError, match=f"has no {image_path.name}"):
        fill_page(page, demo_report.store)
    assert "Stale." in page.read_text()


def test_fill_page_rejects_an_unclosed_marker(demo_report, tmp_path):
    page = write_page(tmp_path, "results")
    text = f"<!-- small: answer -->\n{page.read_text()}"
    page.write_text(text)
    with pytest.raises(SkyablateError, match="unmatched marker"):
        fill_page(page, demo_report.store)
    assert page.read_text() == text


def test_fill_page_rejects_a_stale_report(demo_report, tmp_path):
    store = shutil.copytree(demo_report.store, tmp_path / "runs", ignore_dangling_symlinks=True)
    fill_page(write_page(tmp_path, "results"), store)
    (store / demo_report.manifest.run_ids[0] / "result.json").unlink()
    with pytest.raises(SkyablateError, match="not up to date"):
        fill_page(write_page(tmp_path, "results"), store)
