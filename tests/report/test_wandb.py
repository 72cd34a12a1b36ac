import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import wandb
from wandb_workspaces.workspaces import _api

from report_cases import BETTER_ROW, ROW_NAMES
from skyablate.analysis.summary import summarise
from skyablate.cli.terminal import TerminalReporter
from skyablate.report.document import Report
from skyablate.report.writers import wandb_workspace
from skyablate.report.writers.wandb_summary import log_summary, merge_wandb_settings
from skyablate.runs.store import list_runs
from support import compose_settings
from synthetic_store import make_study, write_store
from wandb_files import read_wandb_runs
from wandb_server import serve_wandb


@pytest.mark.slow
def test_log_summary_has_the_table_and_plots_and_no_dataset_image(edge_case_report):
    (run,) = read_wandb_runs(edge_case_report.store)
    assert (run.group, run.job_type, run.exit_code) == ("synthetic", "summary", 0)
    (claims_path,) = run.directory.glob("files/media/table/claims*.json")
    assert {"observed as claimed", "budget=demo, epochs 7, data demo"} <= set(
        json.loads(claims_path.read_bytes())["data"][0]
    )
    (path,) = run.directory.glob("files/media/table/table*.json")
    table = json.loads(path.read_bytes())
    rows = {row[0]: dict(zip(table["columns"], row, strict=True)) for row in table["data"]}
    assert list(rows) == ROW_NAMES
    assert rows[BETTER_ROW]["verdict"] == "better"
    assert rows[BETTER_ROW]["difference"] == pytest.approx(rows[BETTER_ROW]["map50"] - rows["base"]["map50"])
    plots = [path.name for path in run.directory.glob("files/media/images/**/*.*")]
    charts = [path for path in edge_case_report.directory.glob("pictures/*.png") if "side_by_side" not in path.name]
    assert len(plots) == len(charts) > 5
    assert list(edge_case_report.directory.glob("pictures/side_by_side*"))
    assert not any(name.startswith("side_by_side") for name in plots)


def test_log_summary_labels_a_demo_and_has_the_requested_image_count(demo_report):
    (run,) = read_wandb_runs(demo_report.store)
    assert (run.name, run.tags) == ("small, summary (DEMO)", ["demo"])
    assert len(list(run.directory.glob("files/media/images/**/side_by_side*"))) == 1


def test_log_summary_is_matched_by_the_documented_sync_pattern(demo_report):
    manual = (Path(__file__).parents[2] / "docs" / "wandb.md").read_text("utf-8")
    (pattern,) = re.findall(r"wandb sync runs/([\w*/-]+)", manual)
    (run,) = read_wandb_runs(demo_report.store)
    assert list(demo_report.store.glob(pattern)) == [run.directory]


ONLINE_FILES = ["online-id.txt"]


@pytest.mark.parametrize(
    ("wandb_files", "overrides", "expected_mode"),
    [
        (ONLINE_FILES, [], "online"),
        (["offline-run-1"], [], "offline"),  # as WANDB_MODE=offline leaves it, also in version 0.3.1
        ([*ONLINE_FILES, "offline-run-1"], [], "offline"),
        ([], [], "offline"),
        (["disabled"], [], None),
        ([], ["logger=none"], None),
        ([], ["logger=tensorboard"], None),
    ],
)
@pytest.mark.slow
def test_log_summary_is_as_private_as_any_seed(tmp_path, monkeypatch, capsys, wandb_files, overrides, expected_mode):
    manifest = write_store(tmp_path, make_study(["base"]), 2, overrides=("data.scenes.train=1", "data.scenes.val=1"))
    for run in list_runs(tmp_path):
        is_second_seed = run.id == manifest.rows["base"].runs[1]
        (run.path / "wandb").mkdir()
        for name in wandb_files if is_second_seed else ONLINE_FILES:
            (run.path / "wandb" / name).touch()
        if is_second_seed:
            run.write_settings(run.read_settings().model_copy(update={"logger": compose_settings(*overrides).logger}))
    report = Report(manifest.key, "Title", "", "", "", highlights=(), lead_plot=None, chapters=())
    directory = tmp_path / "reports" / manifest.key
    directory.mkdir(parents=True)
    with serve_wandb(monkeypatch) as server:
        log_summary(report, summarise(tmp_path, manifest), directory, "digest", TerminalReporter())
    assert bool(server.request_paths) == (expected_mode == "online")
    assert [run.job_type for run in server.runs.values()] == ["summary"] * (expected_mode == "online")
    assert (f"W&B: {server.url}/" in capsys.readouterr().err) == (expected_mode == "online")
    assert len(read_wandb_runs(tmp_path / "reports")) == (expected_mode == "offline")


@pytest.mark.slow
def test_log_summary_failure_does_not_stop_the_report(skyablate, tmp_path, monkeypatch):
    def raise_connection_error(*args, **kwargs):
        raise ConnectionResetError("Connection lost")

    write_store(tmp_path, make_study(["base"]), 1, overrides=("data.scenes.train=1", "data.scenes.val=1"))
    monkeypatch.setattr(wandb.Run, "_log", raise_connection_error)
    result = skyablate("report", "--store", tmp_path)
    assert (result.status, result.err.count("W&B: ")) == (0, 1)
    assert list(tmp_path.glob("reports/*/report.html"))
    assert not list(tmp_path.glob("reports/*/wandb/logged.txt"))


def test_merge_wandb_settings_selects_the_most_private_values():
    merged = merge_wandb_settings(
        [
            compose_settings("wandb.mode=online", "wandb.images=0", "wandb.tags=[a]"),
            compose_settings("wandb.mode=offline", "wandb.images=3", "wandb.tags=[a,b]"),
        ]
    )
    assert (merged.mode, merged.images, merged.tags) == ("offline", 0, ["a"])


def test_dashboard_without_a_login_suggests_wandb_login(skyablate, demo_report):
    result = skyablate("dashboard", "small", "--store", demo_report.store)
    assert result.status == 2
    assert "built but not saved" in result.err
    assert "wandb login" in result.err


@pytest.fixture
def saved_views(monkeypatch):
    """Mock a login and W&B's server, and return the list of saved views."""
    views = []

    def upsert_view(view):
        views.append(view)
        return {"upsertView": {"view": {"id": "1", "name": view.name}}}

    monkeypatch.setattr(wandb_workspace, "resolve_mode", lambda requested_mode: "online")
    monkeypatch.setattr(wandb, "Api", lambda: SimpleNamespace(default_entity="someone"))
    monkeypatch.setattr(_api, "upsert_view2", upsert_view)
    monkeypatch.setattr(_api, "app_url", lambda: "https://wandb.invalid/")
    return views


def test_dashboard_shows_the_runs_and_summary_of_a_study(skyablate, demo_report, saved_views):
    result = skyablate("dashboard", "--store", demo_report.store)
    assert "DEMO: small: https://wandb.invalid/someone/skyablate?nw=" in result.out
    (view,) = saved_views
    section = view.spec.model_dump(by_alias=True, exclude_none=True)["section"]
    (summary,) = read_wandb_runs(demo_report.store)
    filters = section["runSets"][0]["filters"]["filters"]
    assert {clause["key"]["name"].removesuffix(".value"): clause["value"] for clause in filters} == {
        "run_id": [row.runs[0] for row in demo_report.manifest.rows.values()],
        "report": [summary.config["report"]],
    }
    assert filters[1]["connector"] == "OR"
    assert any(key.startswith("plots/forest") for key in summary.history[0])
    for key in ("plots/forest", "objectness_loss", "quality_loss", "train/loss", "train/box_loss", "val/loss"):
        assert f'"{key}"' in json.dumps(section)


def test_dashboard_reports_a_server_error_in_one_line(skyablate, demo_report, saved_views, monkeypatch):
    def raise_comm_error(view):
        raise wandb.errors.CommError("project not found")

    monkeypatch.setattr(_api, "upsert_view2", raise_comm_error)
    result = skyablate("dashboard", "--store", demo_report.store)
    assert (result.status, result.err) == (2, "error: W&B rejected the workspace: project not found\n")
