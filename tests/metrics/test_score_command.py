import json

import pytest
import typer
from PIL import Image
from rich.console import Console
from typer.testing import CliRunner

from scoring_cases import CAR, make_detections, make_record, make_split
from skyablate.cli.score import score_detections
from skyablate.data.detection_files import read_visdrone_detections, save_detections
from skyablate.data.readers import visdrone
from skyablate.errors import SkyablateError
from skyablate.metrics.scoring import score
from skyablate.report.data_views import render_scores


def run_score(*arguments):
    app = typer.Typer()
    app.command()(score_detections)
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def root(tmp_path):
    """Write a test split with a car and a bus, and detections of both. The bus has a low score."""
    for directory in ("test-dev/images", "test-dev/annotations", "results"):
        (tmp_path / directory).mkdir(parents=True)
    Image.new("RGB", (64, 48)).save(tmp_path / "test-dev/images/a.jpg")
    (tmp_path / "test-dev/annotations/a.txt").write_text("2,2,10,10,1,4,0,0\n30,2,10,10,1,9,0,0\n")
    (tmp_path / "results/a.txt").write_text("2,2,10,10,0.9,4,-1,-1\n30,2,10,10,0.2,9,-1,-1\n")
    return tmp_path


@pytest.mark.real_data
@pytest.mark.parametrize("engine", ["fast", "pycocotools"])
@pytest.mark.slow
def test_score_command_matches_reference_toolkits_on_real_labels(real_data, engine):
    directory = real_data / "scoring"
    scores = json.loads(run_score(directory, directory / "detections", "--json", "--engine", engine))
    for protocol, expected in json.loads((directory / "expected.json").read_text()).items():
        for key, value in expected.items():
            assert scores[protocol][key] == pytest.approx(value, abs=1e-6), (protocol, key)


def test_score_command_scores_npz_like_result_directory(root):
    split = visdrone.read("test", str(root))
    save_detections(root / "detections.npz", split, read_visdrone_detections(root / "results", split))
    from_directories = json.loads(run_score(root / "test-dev", root / "results", "--json"))
    assert from_directories["visdrone"]["map50"] == 1
    assert json.loads(run_score(root, root / "detections.npz", "--split", "test", "--json")) == from_directories


@pytest.mark.parametrize("option", [("--max-detections", 1), ("--confidence", 0.5)])
def test_score_command_forwards_options(root, option):
    assert json.loads(run_score(root / "test-dev", root / "results", "--json", *option))["coco"]["recall"] == 0.5


def test_score_command_prints_protocols_and_max_detections(root):
    text = run_score(root / "test-dev", root / "results", "--max-detections", 100)
    for expected in ("coco protocol, at most 100", "visdrone protocol", "awning-tricycle", "n/a", "100.0"):
        assert expected in text


def test_score_command_names_missing_detections_path(root):
    with pytest.raises(SkyablateError, match="reslts: No such file"):
        run_score(root / "test-dev", root / "reslts")


def test_score_tables_escape_markup_in_class_names():
    scores = score(make_split(make_record((0, 0, 9, 9, CAR)), is_visdrone=False), [make_detections()])
    console = Console(width=80)
    with console.capture() as capture:
        console.print(render_scores(scores, ["[red]car", "[/bus]", ":bus:"]))
    assert all(name in capture.get() for name in ("[red]car", "[/bus]", ":bus:"))
    assert "visdrone" not in capture.get()
