"""A store written by the first release. Every later version must be able to read all of it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from skyablate.builders import build_detector
from skyablate.config.composer import Composer
from skyablate.config.schema import Settings
from skyablate.errors import SkyablateError
from skyablate.inference.backends.torch import load_detector
from skyablate.models.weights import save_weights
from skyablate.runs.run_directory import RunDirectory
from skyablate.runs.store import summarize_runs
from skyablate.studies.planner import Planner

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format_1"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


@pytest.fixture
def run(tmp_path):
    return RunDirectory(shutil.copytree(FIXTURE / "store", tmp_path / "store") / EXPECTED["id"])


@pytest.mark.slow
def test_format_1_run_is_listed_and_reported(skyablate, run):
    (summary,) = json.loads(skyablate("runs", "--store", run.path.parent, "--json").out)
    assert (summary["state"], summary["map50"]) == ("finished", EXPECTED["map50"])
    assert skyablate("report", "--store", run.path.parent).status == 0
    (table,) = run.path.parent.glob("reports/*/table.csv")
    assert repr(EXPECTED["map50"]) in table.read_text()


def test_format_1_model_gives_pinned_predictions(run):
    detector, classes = load_detector(run)
    with torch.no_grad():
        predictions = detector(torch.linspace(0, 1, 3 * 64 * 64).view(1, 3, 64, 64))
    assert list(classes) == EXPECTED["classes"]
    assert detector.assigner.decode(predictions)[0, 100].tolist() == pytest.approx(EXPECTED["box"], rel=1e-3)
    assert predictions.compute_scores()[0, 100].tolist() == pytest.approx(EXPECTED["scores"], rel=1e-3)


@pytest.mark.slow
def test_release_0_2_sky_settings_load(tmp_path):
    run, settings = (
        RunDirectory(tmp_path),
        Composer().compose_settings(["model=sky_n", "budget=paper", "head.bins=null"]),
    )
    save_weights(build_detector(settings, 2), "ab", run.weights)
    stored = settings.model_dump()
    stored["assigner"]["soft"] = 0
    del stored["optimizer"]["block"], stored["head"]["bins"], stored["scoring"]["voting_iou"]
    run.config.write_text(yaml.safe_dump(stored))
    assert load_detector(run)[1] == ("a", "b")
    assert run.read_settings().scoring.voting_iou is None


@pytest.mark.slow
def test_format_1_run_works_for_eval_and_as_initial_weights(skyablate, run):
    assert json.loads(skyablate("eval", run.path, "--json").out)["map50"] == pytest.approx(EXPECTED["map50"], abs=0.01)
    cli_result = skyablate(
        "train", *EXPECTED["overrides"], "epochs=1", f"weights={run.path}", f"store={run.path.parent}"
    )
    assert cli_result.status == 0
    assert cli_result.err.count(" 0 fresh") == 3


@pytest.mark.slow
def test_format_1_checkpoint_resumes(skyablate, run):
    """The id is recomputed, because it hashes JPEG files whose bytes depend on the version of OpenCV."""
    command = ["train", *EXPECTED["overrides"], "anchors=coverage", f"store={run.path.parent / 'resumed'}"]
    (job,) = Planner(Composer()).plan_sweep(command[1:], multirun=False).jobs
    job.run.path.mkdir(parents=True)
    shutil.copy(run.checkpoint, job.run.checkpoint)
    assert "Resuming after epoch" in skyablate(*command).err
    assert job.run.weights.read_bytes() == run.weights.read_bytes()


def test_runs_reports_newer_result_format(skyablate, run):
    run.result.write_text(json.dumps({**run.read_result(), "format_version": 99}))
    (summary,) = json.loads(skyablate("runs", "--store", run.path.parent, "--json").out)
    assert "needs a newer skyablate" in summary["cause"]


def test_read_settings_accepts_any_valid_yaml(run):
    text = run.config.read_text()
    expected = Settings.from_dict(yaml.safe_load(text))
    assert run.read_settings() == expected
    # An anchor, a comment, a BOM and CRLF line ends, as an editor or another YAML writer may produce.
    aliased = text.replace("\nseed: ", "\nseed: &seed ").replace("\n  images: ", "\n  images: *seed #")
    run.config.write_text(f"# mine\n---\n{aliased}", encoding="utf-8-sig", newline="\r\n")
    assert (run.read_settings().wandb.images, run.read_settings().backbone) == (expected.seed, expected.backbone)
    run.config.write_text(f"{text}a: b: c\n")
    with pytest.raises(SkyablateError, match=f"is damaged: .* line {len(text.splitlines()) + 1},"):
        run.read_settings()


def test_summarize_runs_continues_after_unreadable_run(run):
    (run.path.parent / "other" / "config.yaml").mkdir(parents=True)
    run.result.write_text('{"format_version": "1"}')
    causes = {summary["id"]: summary["cause"] for summary in summarize_runs(run.path.parent)}
    assert "result.json is damaged" in causes[run.id]
    assert "config.yaml: " in causes["other"]
