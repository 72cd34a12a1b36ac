"""`skyablate score` on every combination of dataset format and detections format."""

import json
from dataclasses import replace

import pytest

from data.dataset_writers import TRAIN, snapshot_directory, write_dataset, write_file, write_noise_image
from scoring_cases import make_detections
from skyablate.data.detection_files import save_detections, write_visdrone_detections
from skyablate.data.readers import visdrone, yolo
from skyablate.data.scoring_inputs import read_scoring_inputs
from skyablate.errors import SkyablateError
from skyablate.metrics.coco import write_coco_json

FORMATS = ("visdrone", "yolo", "coco", "voc")
CAR, BUS = 3, 8
# One detected car per image, and one missed bus.
VAL = {"007": [("car", 10, 20, 32, 32), ("bus", 50, 0, 40, 20)], "8": [("car", 0, 0, 9, 9)], "c": [("car", 5, 5, 9, 9)]}
DETECTIONS = [
    make_detections((10, 20, 32, 32, CAR, 0.9)),
    make_detections((0, 0, 9, 9, CAR, 0.8)),
    make_detections((5, 5, 9, 9, CAR, 0.7)),
]


@pytest.fixture(scope="module")
def dataset_roots(tmp_path_factory):
    return {name: write_dataset(tmp_path_factory.mktemp(name), name, {"train": TRAIN, "val": VAL}) for name in FORMATS}


@pytest.fixture(scope="module")
def val_split(dataset_roots):
    return visdrone.read("val", str(dataset_roots["visdrone"]))


@pytest.fixture
def score_json(skyablate):
    def run_score(*arguments):
        result = skyablate("score", *arguments, "--json")
        assert result.status == 0, result.err
        return json.loads(result.out)

    return run_score


def write_results(directory, images=tuple(VAL), category=CAR + 1, **fields):
    rows = [
        {"image_id": image, "category_id": category, "bbox": boxes[0][1:], "score": 0.9, **fields}
        for image, boxes in zip(images, VAL.values(), strict=True)
    ]
    return write_file(directory / "results.json", json.dumps(rows))


def test_score_command_matches_official_toolkit_on_submission(dataset_roots, val_split, score_json, tmp_path):
    write_visdrone_detections(tmp_path, val_split, DETECTIONS)
    assert (tmp_path / "8.txt").read_text() == "0.0000,0.0000,9.0000,9.0000,0.8,4,-1,-1\n"
    official = score_json(dataset_roots["visdrone"], tmp_path)["visdrone"]
    assert (official["map50_95"], official["class_mean_map50_95"]) == pytest.approx((0.75, 0.5))


def test_write_visdrone_detections_supports_unlabeled_split(tmp_path):
    write_noise_image(tmp_path / "VisDrone2019-DET-test-challenge/images/a.jpg")
    write_visdrone_detections(tmp_path / "out", visdrone.read("challenge", str(tmp_path)), DETECTIONS[:1])
    assert (tmp_path / "out/a.txt").read_text().endswith("0.9,4,-1,-1\n")


@pytest.mark.parametrize("split", ["train", "val"])
def test_write_visdrone_detections_rejects_label_directory(dataset_roots, val_split, split):
    before = snapshot_directory(dataset_roots["visdrone"])
    with pytest.raises(SkyablateError, match="part of a dataset"):
        write_visdrone_detections(dataset_roots["visdrone"] / split / "annotations", val_split, DETECTIONS)
    assert snapshot_directory(dataset_roots["visdrone"]) == before


def test_detection_writers_overwrite_only_their_previous_output(val_split, tmp_path):
    writers = {
        f"{val_split.records[0].name}.txt": lambda path: write_visdrone_detections(path, val_split, DETECTIONS),
        "detections.json": lambda path: write_coco_json(path, val_split, DETECTIONS, 500),
    }
    for index, (name, write) in enumerate(writers.items()):
        write(tmp_path / "twice"), write(tmp_path / "twice")
        (occupied := tmp_path / str(index)).mkdir()
        (occupied / name).write_text("3 0.5 0.5 0.1 0.1")
        with pytest.raises(SkyablateError, match="would be lost"):
            write(occupied)
        assert [file.read_text() for file in occupied.iterdir()] == ["3 0.5 0.5 0.1 0.1"]


@pytest.mark.parametrize("file_type", ["submission", "detections.npz", "detections.json", "predicted.json"])
def test_score_command_gives_same_metrics_for_every_format(dataset_roots, val_split, score_json, tmp_path, file_type):
    write_visdrone_detections(tmp_path / "submission", val_split, DETECTIONS)
    save_detections(tmp_path / "detections.npz", val_split, DETECTIONS)
    write_coco_json(tmp_path, val_split, DETECTIONS, 500)
    predicted = [
        {"image": f"photos/{name}.jpg", "class": "car", "score": entry.scores[0], "box": entry.boxes[0].tolist()}
        for name, entry in zip(VAL, DETECTIONS, strict=True)
    ]
    write_file(tmp_path / "predicted.json", json.dumps(predicted))
    first, *others = (score_json(root, tmp_path / file_type)["coco"] for root in dataset_roots.values())
    assert (first["map50_95"], first["recall"], first["confidence"]) == pytest.approx((0.5, 0.75, 0.7))
    assert others == [first] * 3


def test_score_command_scores_coco_export_without_images(val_split, score_json, tmp_path):
    write_coco_json(tmp_path, val_split, DETECTIONS, 500)
    assert score_json(tmp_path / "truth.json", tmp_path / "detections.json")["coco"]["recall"] == 0.75


def test_score_command_accepts_yolov5_results_with_first_class(dataset_roots, score_json, skyablate, tmp_path):
    file = write_results(tmp_path, images=[7, 8, "c"], category=CAR)
    assert "--first-class 0 or --first-class 1" in skyablate("score", dataset_roots["yolo"], file).err
    assert score_json(dataset_roots["yolo"], file, "--first-class", 0)["coco"]["recall"] == 0.75


def test_score_command_accepts_detector_class_order(dataset_roots, score_json, tmp_path):
    file = write_results(tmp_path, category=0)
    metrics = score_json(dataset_roots["coco"], file, "--classes", "car,bus")["coco"]
    assert metrics["ap50_per_class"] == pytest.approx([1, 0])


def test_score_command_keeps_dont_care_index_in_yolo_results(score_json, tmp_path):
    root = write_dataset(tmp_path / "set", "yolo", {"train": TRAIN, "val": VAL})
    write_file(root / "data.yaml", (root / "data.yaml").read_text().replace("people", "DontCare"))
    assert score_json(root, write_results(tmp_path, category=CAR), "--first-class", 0)["coco"]["recall"] == 0.75
    split = yolo.read("val", str(root))
    write_coco_json(tmp_path, split, [replace(entry, labels=entry.labels - 1) for entry in DETECTIONS], 500)
    assert score_json(root, tmp_path / "detections.json")["coco"]["recall"] == 0.75


def test_score_command_scores_empty_results_as_zero(dataset_roots, score_json, tmp_path):
    assert score_json(dataset_roots["coco"], write_file(tmp_path / "none.json", "[]"))["coco"]["map50"] == 0


def test_score_command_uses_held_out_val_split_of_run(score_json, tmp_path):
    root = write_dataset(tmp_path / "set", "yolo", {"train": TRAIN})
    split = yolo.read("val", str(root), val_share=0.3, split_seed=5)
    perfect = [
        make_detections(*[(*box, visdrone.CLASSES.index(name), 1) for name, *box in TRAIN[record.name]])
        for record in split.records
    ]
    save_detections(tmp_path / "detections.npz", split, perfect)
    assert score_json(root, tmp_path / "detections.npz")["coco"]["recall"] == 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"images": [1, 2, 99]}, "detections[2] is for the image '99'"),
        ({"category": 11}, "detections[0] has the class '11'"),
        ({"score": None}, "for a score"),
        ({"bbox": [1, 2, 3]}, "four numbers"),
    ],
)
def test_score_command_names_invalid_result(dataset_roots, skyablate, tmp_path, fields, message):
    result = skyablate("score", dataset_roots["coco"], write_results(tmp_path, **fields))
    assert result.status == 2 and "results.json" in result.err and message in result.err


@pytest.mark.parametrize("file_type", ["npz", "json"])
def test_read_for_scoring_finds_detections_in_directory(dataset_roots, val_split, tmp_path, file_type):
    with pytest.raises(SkyablateError, match=r"contains no detections\.npz"):
        read_scoring_inputs(dataset_roots["visdrone"], tmp_path)
    if file_type == "npz":
        save_detections(tmp_path / "detections.npz", val_split, DETECTIONS)
    else:
        write_results(tmp_path).rename(tmp_path / "detections.json")
    _, detections = read_scoring_inputs(dataset_roots["visdrone"], tmp_path)
    assert [entry.boxes.tolist() for entry in detections] == [entry.boxes.tolist() for entry in DETECTIONS]
