import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from data.dataset_writers import (
    TWO_BOXES,
    build_coco_document,
    format_yolo_labels,
    snapshot_directory,
    write_dataset,
    write_file,
    write_layout,
    write_noise_image,
)
from skyablate.data.readers.formats import detect_formats
from skyablate.data.readers.visdrone import CLASSES
from skyablate.errors import SkyablateError

# At 640 the 1280-pixel image is halved. YOLOv5's smallest anchor is 10x13, and matches boxes above 1/4 of that.
BOXES_OF_FOUR_SIZES = "0,0,4,40,1,1,0,0\n9,0,40,6,1,1,0,0\n0,50,20,20,1,4,0,0\n0,99,100,100,1,4,0,0\n"


@pytest.fixture
def run_check(skyablate):
    def run_command(root, *arguments):
        result = skyablate("data", "check", root, "--json", "--no-sheet", *arguments)
        assert result.status == 0, result.err
        return json.loads(result.out)

    return run_command


def test_data_check_counts_by_split_and_class(run_check, tmp_path):
    report = run_check(write_dataset(tmp_path, "coco"))
    counts = {
        name: (split["images"], split["boxes"], split["background_images"]) for name, split in report["splits"].items()
    }
    assert counts == {"train": (10, 20, 0), "val": (3, 4, 1)}
    assert report["classes"] == list(CLASSES)
    assert report["splits"]["val"]["boxes_per_class"] == dict.fromkeys(CLASSES, 0) | {
        "car": 2,
        "bus": 1,
        "pedestrian": 1,
    }
    assert report["overrides"] == ["data=coco", f"data.root={tmp_path}"]
    assert (report["in_two_splits"], report["splits"]["train"]["repairs"]) == ([], {})


def test_data_check_too_small_fraction_depends_on_resolution_and_anchors(run_check, tmp_path):
    write_noise_image(tmp_path / "train/images/a.jpg", size=(1280, 200))
    write_file(tmp_path / "train/annotations/a.txt", BOXES_OF_FOUR_SIZES)
    report = run_check(tmp_path, "resolution=320")
    assert report["sizes"]["boxes"] == {"0-8": 0, "8-16": 2, "16-32": 1, "32-96": 0, "96+": 1}
    assert report["too_small"] == {
        "320": {"to_match": 0.5, "to_train_on": 0.5},
        "640": {"to_match": 0.5, "to_train_on": 0.25},
        "1024": {"to_match": 0, "to_train_on": 0},
        "1504": {"to_match": 0, "to_train_on": 0},
    }
    assert run_check(tmp_path, "levels=p2_p5")["too_small"]["640"]["to_match"] == 0.25
    assert report["command"] is None and "no val boxes" in report["notes"][0]


def test_data_check_counts_repairs_and_cross_split_duplicates(run_check, tmp_path):
    invalid_boxes = [*TWO_BOXES, TWO_BOXES[0], ("car", 90, 0, 7, 9), ("car", 5, 5, 0, 9)]
    write_dataset(
        tmp_path,
        "voc",
        {"train": {"a": invalid_boxes, "b.rf.1": TWO_BOXES, "d": TWO_BOXES}, "val": {"c": invalid_boxes, "b.rf.2": []}},
    )
    shutil.copy(tmp_path / "JPEGImages/a.jpg", tmp_path / "JPEGImages/c.jpg")
    report = run_check(tmp_path)
    repairs = {"clipped to the image": 1, "dropped for having no area": 1, "dropped as repeats": 1}
    assert report["splits"]["train"]["repairs"] == repairs
    assert [group["images"] for group in report["in_two_splits"]] == [
        {"train": [f"{tmp_path}/JPEGImages/{first}.jpg"], "val": [f"{tmp_path}/JPEGImages/{second}.jpg"]}
        for first, second in (("a", "c"), ("b.rf.1", "b.rf.2"))
    ]


@pytest.mark.slow
def test_data_check_prints_tables_and_runnable_command_and_draws_sheet(skyablate, tmp_path, monkeypatch):
    root = write_dataset(tmp_path / "无人机 (1)", "yolo")
    write_file(root / "data.yaml", (root / "data.yaml").read_text().replace("car", "'[/red]$汽车^^$'"))
    monkeypatch.chdir(root)
    before, result = snapshot_directory(root), skyablate("data", "check", ".", "resolution=224")
    assert result.status == 0, result.err
    assert "[/red]$汽车^^$" in result.out
    assert snapshot_directory(root) == before

    (sheet,) = (line.partition(": ")[2] for line in result.out.splitlines() if line.startswith("Augmented samples"))
    with Image.open(sheet) as image:
        pixels = np.asarray(image, int)[: image.height * 9 // 10]  # above the legend
    assert (np.ptp(pixels, axis=2) > 180).any()  # only a box outline is this saturated
    (figure,) = (line.partition(": ")[2] for line in result.out.splitlines() if line.startswith("Label distribution"))
    assert figure == sheet.replace(".jpg", "-labels.png")
    assert {path.suffix for path in Path(sheet).parent.glob("data-check-labels.*")} == {".png", ".pdf"}
    command = shlex.split(result.out.splitlines()[-1])
    assert skyablate(*command[1:], "budget=demo", f"store={tmp_path / 'runs'}", "--dry-run").status == 0


@pytest.mark.parametrize("split", ["train", "val"])
def test_data_check_fails_on_split_without_boxes_and_names_label_directory(skyablate, tmp_path, split):
    (write_dataset(tmp_path, "yolo") / "labels" / split).rename(tmp_path / "labels/other")
    result = skyablate("data", "check", tmp_path, "--json", "--no-sheet")
    assert result.status == 2 and f"{tmp_path}/labels/{split}" in result.err
    assert json.loads(result.out)["error"].startswith(f"The {split} split of {tmp_path} has no boxes")


def test_data_check_rejects_sheet_inside_dataset(skyablate, tmp_path):
    result = skyablate("data", "check", write_dataset(tmp_path, "yolo"), "--sheet", tmp_path / "images/val/v0.jpg")
    assert result.status == 2 and "inside the dataset" in result.err


def test_data_check_notes_second_format_and_accepts_override(run_check, tmp_path):
    write_file(
        write_dataset(tmp_path, "yolo") / "val.json",
        json.dumps(build_coco_document({"v0": TWO_BOXES, "v1": TWO_BOXES})),
    )
    assert "add data=coco" in " ".join(run_check(tmp_path)["notes"])
    assert run_check(tmp_path, "data=coco")["splits"]["train"]["images"] == 1


def test_detect_formats_ignores_label_studio_notes_file(tmp_path):
    write_layout(tmp_path, "images/{stem}.jpg", "labels/{stem}.txt", format_yolo_labels)
    write_file(tmp_path / "notes.json", '{"categories": [{"id": 0, "name": "car"}], "info": {"version": "1.0"}}')
    assert detect_formats(tmp_path) == ["yolo"]


@pytest.mark.parametrize(
    ("file", "argument", "message"),
    [("a.zip", "a.zip", "Unzip it"), ("a.jpg", "", "no labels"), ("a.txt", "", "no images")],
)
def test_detect_formats_explains_path_that_is_not_a_dataset(tmp_path, file, argument, message):
    write_file(tmp_path / file, "")
    with pytest.raises(SkyablateError, match=message):
        detect_formats(tmp_path / argument)
