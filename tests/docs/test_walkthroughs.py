"""Run each walk-through to completion with the documented commands, on tiny datasets and one-step schedules."""

import csv
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import av
import pytest
import torch

from docs.pages import REPOSITORY_ROOT, WALKTHROUGHS, extract_block_commands, extract_code_blocks
from docs.stubs import compose_tiny_settings, write_external_results, write_input_files, write_yolov5_checkpoint
from skyablate.config.composer import Composer
from skyablate.models.weights import read_weights
from skyablate.runs.store import list_runs

EXAMPLE_DIRECTORY = Path("examples", "triplet_attention")
ATTENTION_SECTION = "Add an attention module"
NECK_SECTION = "Add a neck with a new upsampler"
PAPER_SECTION = "From your own block to a paper's PDF"


def extract_source_files(section):
    """Return the source blocks of `section`, keyed by the path in each block's first comment line."""
    code_blocks = extract_code_blocks(WALKTHROUGHS, "python", "yaml", "latex", section=section)
    return dict(block.lstrip("#% ").split("\n", 1) for block in code_blocks)


def write_source_files(section):
    for name, text in extract_source_files(section).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, "utf-8")


@pytest.fixture
def run_walkthrough(skyablate, tmp_path, monkeypatch):
    """Return a function that runs the commands of one section of the page, and returns their results."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(Composer, "compose_settings", compose_tiny_settings)
    monkeypatch.setattr("skyablate.data.download.install_dataset", lambda *_: {"train": 10, "val": 3, "test": 3})
    write_input_files(tmp_path)

    def run_section(section):
        results = []
        for program, *arguments in extract_block_commands(WALKTHROUGHS, section):
            if program == "cd":
                os.chdir(*arguments)
                continue
            if program in ("cp", "pdflatex"):
                command = " ".join([program, *arguments])  # the shell expands the wildcards
                subprocess.run(command, shell=True, check=True, stdin=subprocess.DEVNULL)
                continue
            assert program == "skyablate"
            results.append(skyablate(*arguments))
            assert results[-1].status == 0, results[-1].err
        return results

    return run_section


@pytest.mark.slow
def test_attention_walkthrough_writes_a_latex_table(run_walkthrough):
    shutil.copytree(REPOSITORY_ROOT / EXAMPLE_DIRECTORY, EXAMPLE_DIRECTORY, ignore=shutil.ignore_patterns("runs"))
    (study_result,) = run_walkthrough(ATTENTION_SECTION)
    table = Path(re.search(r"LaTeX: +(.+)", study_result.out)[1])
    assert all(row in table.read_text("utf-8") for row in ("CBAM &", "S-ECA &", "Triplet attention &"))
    with table.with_suffix(".csv").open(encoding="utf-8-sig") as file:
        parameter_rows = [line for line in csv.DictReader(file) if line["measure"] == "parameters"]
    assert [line["n"] for line in parameter_rows] == ["3", "3", "3"]
    assert len({line["mean"] for line in parameter_rows}) == 3


def test_attention_walkthrough_shows_the_example_files():
    source_files = extract_source_files(ATTENTION_SECTION)
    assert len(source_files) == 3
    for name, text in source_files.items():
        assert (REPOSITORY_ROOT / EXAMPLE_DIRECTORY / name).read_text("utf-8").endswith(text), name


def test_triplet_attention_averages_a_gate_for_each_pair_of_axes():
    attention = runpy.run_path(REPOSITORY_ROOT / EXAMPLE_DIRECTORY / "triplet_attention.py")["TripletAttention"](4, 1)
    for conv, _ in attention.eval().branches:
        torch.nn.init.ones_(conv.weight)
    x = torch.randn(1, 4, 3, 5, generator=torch.Generator().manual_seed(0))
    gates = [(values.max() + values.mean()).sigmoid() for values in (x[0, :, 1, 4], x[0, 2, :, 4], x[0, 2, 1, :])]
    torch.testing.assert_close(attention(x)[0, 2, 1, 4], x[0, 2, 1, 4] * sum(gates) / 3)


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="no pdflatex or pdftotext")
def test_paper_walkthrough_compiles_a_test_table_and_a_heat_map(run_walkthrough):
    write_source_files(PAPER_SECTION)
    write_external_results(Path.cwd())
    with Path("paper.yaml").open("a") as file:
        file.write("seeds: 1\n")  # the attention walk-through covers several seeds
    run_walkthrough(PAPER_SECTION)
    pdf_text = subprocess.run(["pdftotext", "-layout", "paper.pdf", "-"], capture_output=True, text=True, check=True)
    text = " ".join(pdf_text.stdout.split())
    for expected in ("VisDrone test split", "Context block", "RT-DETR (external)", "(given)", "AP small", "Input"):
        assert expected in text
    assert "Overfull" not in Path("paper.log").read_text(errors="replace")
    assert Path("table.tex").read_text("utf-8").count(r"\ensuremath{\checkmark}") == 3
    runs = list_runs(Path("runs"))
    assert {run.read_settings().options["model"] for run in runs} == {"yolo11n"}
    assert len({run.read_result()["parameters"] for run in runs}) == 3


@pytest.mark.slow
def test_neck_walkthrough_trains_the_custom_neck_with_attention(run_walkthrough):
    write_source_files(NECK_SECTION)
    run_walkthrough(NECK_SECTION)
    parameter_counts = {}
    for run in list_runs(Path("runs")):
        options = run.read_settings().options
        parameter_counts[options["neck"], options["attention"]] = run.read_result()["parameters"]
    assert parameter_counts["fpn", "none"] < parameter_counts["shuffle_fpn", "none"]
    assert parameter_counts["shuffle_fpn", "none"] < parameter_counts["shuffle_fpn", "se"]


@pytest.mark.slow
def test_deployment_walkthrough_runs_an_int8_model_on_video(run_walkthrough):
    check_result, _, export_result, predict_result = run_walkthrough("From your own images to INT8 on video")
    assert "data=voc" in check_result.out.splitlines()[-1]
    assert Path("data-check.jpg").is_file()
    scores = {run.id: run.read_result()["map50"] for run in list_runs(Path("runs"))}
    assert len(scores) == 4
    assert scores[re.search(r"best is (\w+)", export_result.err)[1]] == max(scores.values())
    assert "int8" in predict_result.out.lower()
    assert isinstance(json.loads(Path("predictions/detections.json").read_bytes()), list)
    with av.open("predictions/flight.mp4") as video:
        assert len(list(video.decode(video=0))) == 3


@pytest.mark.slow
def test_checkpoint_walkthrough_evaluates_and_fine_tunes_a_yolov5_checkpoint(run_walkthrough):
    checkpoint = Path("best.pt")
    write_yolov5_checkpoint(checkpoint)
    _, eval_result, _, _ = run_walkthrough("Start from a YOLOv5 checkpoint")
    assert "official" in eval_result.out.lower()
    initialized_counts = {
        run.read_settings().options["attention"]: sum(run.read_result()["transfer"]["fresh"].values())
        for run in list_runs(Path("runs"))
    }
    assert initialized_counts["none"] == 0 < initialized_counts["cbam"]
    for weights in (run.weights for run in list_runs(Path("runs"))):
        torch.testing.assert_close(*(read_weights(path).tensors["assigner.anchors"] for path in (weights, checkpoint)))
    assert sorted(path.name for path in Path("results").iterdir()) == ["xv0.txt", "xv1.txt", "xv2.txt"]
