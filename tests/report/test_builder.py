import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from report_cases import FOUR_SCENES, write_demo_store
from skyablate.report.builder import ReportDirectory, get_report_directory
from skyablate.runs.run_directory import RunDirectory
from synthetic_store import make_study, write_store
from wandb_files import read_wandb_runs


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_report_command_prints_an_unchanged_report_without_rebuilding_or_logging(demo_report):
    modification_times = get_modification_times(demo_report.directory)
    script = (
        "import sys; from skyablate.cli.main import app; app(sys.argv[1:], standalone_mode=False); "
        "sys.exit(bool({'matplotlib', 'wandb', 'torch'} & set(sys.modules)))"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, "report", "--store", demo_report.store], capture_output=True
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.decode() == demo_report.stdout
    assert get_modification_times(demo_report.directory) == modification_times


@pytest.mark.slow
def test_report_command_reads_a_read_only_store_unless_it_is_stale(skyablate, demo_report, tmp_path, monkeypatch):
    store = shutil.copytree(demo_report.store, tmp_path / "moved", symlinks=True)
    modification_times, access = get_modification_times(store), os.access
    # File modes do not restrict root.
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK and access(path, mode))
    result = skyablate("report", "--store", store)
    assert (result.status, result.out) == (0, demo_report.stdout.replace(str(demo_report.store), str(store)))
    assert get_modification_times(store) == modification_times

    RunDirectory(store / demo_report.manifest.run_ids[0]).result.unlink()
    result = skyablate("report", "--store", store)
    assert (result.status, "out of date" in result.err, "writable copy" in result.err) == (2, True, True)


@pytest.mark.slow
def test_build_reports_restores_a_deleted_file_without_logging_again(skyablate, demo_report, tmp_path):
    store = shutil.copytree(demo_report.store, tmp_path / "moved", symlinks=True)
    table_path = get_report_directory(store, demo_report.manifest).path / "table.tex"
    table_path.unlink()
    assert skyablate("report", "--store", store).status == 0
    assert table_path.read_bytes() == (demo_report.directory / "table.tex").read_bytes()
    assert len(read_wandb_runs(store)) == 1


@pytest.mark.slow
def test_build_reports_rebuilds_after_a_run_changes_and_deletes_stale_files(skyablate, demo_report, tmp_path):
    store = shutil.copytree(demo_report.store, tmp_path / "moved", symlinks=True)
    directory = get_report_directory(store, demo_report.manifest).path
    (directory / "pictures" / "user_plot.png").touch()
    RunDirectory(store / demo_report.manifest.rows["+ variant"].runs[0]).result.write_text("{")
    result = skyablate("report", "small", "--store", store)
    assert result.status == 0
    assert "unreadable" in result.out
    assert not list(directory.glob("pictures/forest.*"))
    assert (directory / "pictures" / "user_plot.png").exists()
    assert len(read_wandb_runs(store)) == 2


@pytest.mark.slow
def test_build_reports_tolerates_corrupt_runs_in_several_studies(skyablate, tmp_path):
    overrides = (*FOUR_SCENES, "wandb.mode=disabled")
    demo_manifest = write_demo_store(tmp_path, "wandb.mode=disabled")
    for row in demo_manifest.rows.values():
        RunDirectory(tmp_path / row.runs[0]).detections.write_bytes(b"PK")
        RunDirectory(tmp_path / row.runs[0]).curves.write_bytes(b"\xff\x00")
    for index, (name, file) in enumerate({"no_config": "config.yaml", "no_result": "result.json"}.items()):
        manifest = write_store(
            tmp_path, make_study({"only": [f"epochs={index + 1}"]}, name=name), 1, overrides=overrides
        )
        (tmp_path / manifest.rows["only"].runs[0] / file).write_text("[")

    result = skyablate("report", "--store", tmp_path)
    assert result.status == 0, result.err
    assert (tmp_path / "reports" / "index.html").read_text("utf-8").count("/report.html") == 3
    assert "detections.npz" in get_report_directory(tmp_path, demo_manifest).html_path.read_text("utf-8")
    assert "No run has finished" in result.out
    assert not read_wandb_runs(tmp_path)


def test_report_directory_keeps_the_stored_keys_of_the_build_record(tmp_path):
    # As version 0.3.1 stored it.
    table = {"name": "t", "title": "T", "notes": [], "tint_key": "Blue"}
    table["columns"] = [{"heading": "n", "cells": [], "kind": "number", "attached": True}]
    plot = {"files": ["pictures/old.jpg"], "title": "P", "caption": "", "panels": 2, "shows_data": True}
    subchapter = {"title": "C", "statements": [], "tables": [table], "pictures": [plot], "folds": []}
    report = dict.fromkeys(["key", "title", "demo_notice", "conditions", "answer"], "")
    report |= {"highlights": [], "lead_picture": plot, "chapters": [{**subchapter, "folds": [subchapter]}]}
    stored = {"report": report, "inputs": "old", "files": ["report.html"]}
    (tmp_path / ".built.json").write_text(json.dumps(stored))

    directory = ReportDirectory(tmp_path)
    record = directory.read_record()
    assert [plot.has_dataset_image for plot in record.report.plots] == [True] * 3
    assert not directory.is_current("old")
    directory.write_record(record)
    assert directory.read_record() == record
    stored_keys, written_keys = (
        set(re.findall(r'"(\w+)":', text)) for text in (json.dumps(stored), (tmp_path / ".built.json").read_text())
    )
    assert stored_keys <= written_keys


def test_report_command_rejects_an_unknown_name_or_an_empty_store(skyablate, demo_report, tmp_path):
    assert "Did you mean 'small'?" in skyablate("report", "smal", "--store", demo_report.store).err
    result = skyablate("report", "--store", tmp_path)
    assert (result.status, result.err.count("\n")) == (2, 1)
