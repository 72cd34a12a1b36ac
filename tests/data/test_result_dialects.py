"""Results as other detectors write them, and the replacement of a submission."""

import errno
import json
from pathlib import Path

import pytest

from data.dataset_writers import TWO_BOXES, build_coco_document, format_yolo_labels, write_dataset, write_file
from scoring_cases import make_detections, make_record, make_split
from skyablate.data.detection_files import write_visdrone_detections
from skyablate.data.scoring_inputs import read_scoring_inputs
from skyablate.errors import SkyablateError

# The dataset's image ids, 1 to 3 in this order, differ from the stems.
IMAGES = {"0003": [("car", 0, 0, 9, 9)], "0001": [("car", 30, 0, 9, 9)], "0002": [("car", 60, 0, 9, 9)]}


def read_boxes(dataset, results, **options):
    split, detections = read_scoring_inputs(dataset, results, **options)
    return {
        record.name: [
            (split.classes[label], left, top, right - left, bottom - top)
            for label, (left, top, right, bottom) in zip(rows.labels, rows.boxes.round(2).tolist(), strict=True)
        ]
        for record, rows in zip(split.records, detections, strict=True)
    }


def read_json_results(directory, results, first_id=1, images=IMAGES, **options):
    document = build_coco_document(images, first_id=first_id, classes=("car", "bus"))
    dataset = write_file(directory / "val.json", json.dumps(document))
    return read_boxes(dataset, write_file(directory / "results.json", json.dumps(results)), **options)


def build_results(image_ids, has_names=True, images=IMAGES, **fields):
    return [
        {"image_id": image_id, "category_id": 1, "bbox": boxes[0][1:], "score": 0.9, **fields}
        | ({"file_name": f"{stem}.jpg"} if has_names else {})
        for image_id, (stem, boxes) in zip(image_ids, images.items(), strict=True)
    ]


@pytest.mark.parametrize("image_ids", [(3, 1, 2), ("0003", "0001", "0002"), (1, 2, 3), (70, 80, 90)])
def test_json_results_follow_the_file_name(tmp_path, image_ids):
    assert read_json_results(tmp_path, build_results(image_ids)) == IMAGES


def test_json_results_use_stems_where_the_ids_are_not_the_datasets(tmp_path):
    images = dict(zip(("0030", "0001", "0002"), IMAGES.values(), strict=True))
    assert read_json_results(tmp_path, build_results((30, 1, 2), has_names=False), images=images) == images


def test_json_results_use_the_ids_that_the_file_defines(tmp_path):
    document = build_coco_document(dict(sorted(IMAGES.items())), classes=("bus", "car"))
    document["annotations"] = [{**item, "score": 0.9} for item in document["annotations"]]
    assert read_json_results(tmp_path, document) == IMAGES


def test_json_results_accept_class_indices_next_to_names(tmp_path):
    results = build_results((1, 2, 3), has_names=False, category_name="bus", score="0.9")
    assert read_json_results(tmp_path, results)["0003"] == [("bus", 0, 0, 9, 9)]


@pytest.mark.parametrize(
    ("results", "message"),
    [
        (build_results((2, 3, 1)), r"detections\[0\] has the image_id 2, which is 0001\.jpg.* file_name '0003\.jpg'"),
        (build_results((3, 1, 2), has_names=False), r"image_id 2 is 0001\.jpg in the dataset.* name of 0002\.jpg"),
        (build_results((1, 2, 3), category_id=2, category_name="car"), "category_id 2, .*'bus'.*category_name 'car'"),
    ],
)
def test_json_results_name_both_sides_of_a_contradiction(tmp_path, results, message):
    with pytest.raises(SkyablateError, match=message):
        read_json_results(tmp_path, results)


def test_json_results_need_first_class_where_category_ids_are_ambiguous(tmp_path):
    with pytest.raises(SkyablateError, match=r"category_id 1 could be bus, as in the dataset, or car"):
        read_json_results(tmp_path, build_results((3, 1, 2)), first_id=0)
    assert read_json_results(tmp_path, build_results((3, 1, 2)), first_id=0, first_class=1) == IMAGES


@pytest.mark.parametrize("data_format", ["visdrone", "yolo", "coco"])
def test_yolo_results_are_read_by_descending_score(tmp_path, data_format):
    write_dataset(tmp_path / "set", data_format, {"train": {"t": TWO_BOXES}, "val": {"a": TWO_BOXES, "b": TWO_BOXES}})
    first, second = format_yolo_labels(TWO_BOXES).splitlines()
    write_file(tmp_path / "exp/labels/a.txt", f"{second} 0.3\r\n{first} 0.8 12\r\n")
    assert read_boxes(tmp_path / "set", tmp_path / "exp") == {"a": TWO_BOXES, "b": []}
    write_file(tmp_path / "exp/labels/a.txt", f"0{first[1:]} 1\n")
    write_file(tmp_path / "exp/classes.txt", "car\npedestrian\n")
    assert read_boxes(tmp_path / "set", tmp_path / "exp/labels") == {"a": TWO_BOXES[:1], "b": []}


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("a", "3 .5 .5 .1 .1", r"a\.txt, line 1: .*--save-conf"),
        ("a", "3 .5 .5 .1 .1 87", r"a\.txt, line 1: .*confidence outside"),
        ("a", "10 .5 .5 .1 .1 .9", r"a\.txt, line 1 has the class '10'"),
        ("t", "3 .5 .5 .1 .1 .9", r"t\.txt has no image in the split 'val'"),
    ],
)
def test_yolo_results_report_file_and_cause(tmp_path, name, row, message):
    write_dataset(tmp_path / "set", "yolo", {"train": {"t": TWO_BOXES}, "val": {"a": TWO_BOXES}})
    with pytest.raises(SkyablateError, match=message):
        read_boxes(tmp_path / "set", write_file(tmp_path / f"results/{name}.txt", row).parent)


def write_submission(directory, names, score):
    split = make_split(*(make_record(name=name) for name in names))
    write_visdrone_detections(directory, split, [make_detections((1, 2, 3, 4, 0, score))] * len(names))
    return read_directory(directory)


def read_directory(directory):
    return {file.name: file.read_text() for file in directory.iterdir()}


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_write_visdrone_detections_keeps_the_earlier_submission_after_a_failure(tmp_path, monkeypatch, error):
    earlier, write_text = write_submission(tmp_path, "abc", 0.5), Path.write_text

    def write_or_fail(path, text, **options):
        write_text(path, text[:5] if path.stem == "b" else text, **options)
        if path.stem == "b":
            raise error

    monkeypatch.setattr(Path, "write_text", write_or_fail)
    with pytest.raises(type(error)):
        write_submission(tmp_path, "abc", 0.9)
    assert read_directory(tmp_path) == earlier


def test_write_visdrone_detections_replaces_the_submission_of_another_split(tmp_path):
    write_file(tmp_path / "notes.txt", "the user's")
    write_submission(tmp_path, "ab", 0.5)
    assert write_submission(tmp_path, "bc", 0.9).keys() == {"b.txt", "c.txt", "notes.txt"}
