"""Labels as labeling tools and public datasets write them."""

import json
import math
import unicodedata
from urllib.parse import quote

import numpy as np
import pytest

from data.dataset_writers import (
    TWO_BOXES,
    build_coco_document,
    extract_boxes,
    format_voc_labels,
    format_yolo_labels,
    write_dataset,
    write_file,
    write_noise_image,
)
from skyablate.data.labels import count_repairs
from skyablate.data.readers import coco, visdrone, voc, yolo
from skyablate.data.readers.geometry import enclose_rotated_box
from skyablate.errors import SkyablateError

READERS = {"visdrone": visdrone.read, "yolo": yolo.read, "coco": coco.read, "voc": voc.read}
BOX = ("car", 10, 20, 30, 8)
NAME = "pré field 1"


def format_element(tag, **children):
    return f"<{tag}>{''.join(f'<{key}>{value}</{key}>' for key, value in children.items())}</{tag}>"


def read_yolo_file(root, config, rows):
    write_noise_image(root / "images/a.jpg", size=(100, 100))
    write_file(root / "labels/a.txt", rows)
    write_file(root / "data.yaml", config)
    return yolo.read("val", str(root), val_share=0)


def read_voc_shape(root, shape):
    write_noise_image(root / "a.jpg")
    write_file(root / "a.xml", f"<annotation><object><name>car</name>{shape}</object></annotation>")
    return voc.read("val", str(root), val_share=0).records[0].boxes.tolist()


@pytest.mark.parametrize("data_format", READERS)
def test_readers_order_the_corners_of_flipped_boxes(tmp_path, data_format):
    boxes = [("car", 40, 28, -30, -8), ("car", 40, 20, -30, 8), ("car", 10, 28, 30, -8), BOX]
    write_dataset(tmp_path, data_format, {"train": {"t": TWO_BOXES}, "val": {"v": boxes}})
    split = READERS[data_format]("val", str(tmp_path))
    assert extract_boxes(split) == {"v": [BOX] * 4}
    assert (count_repairs(split)["drawn from another corner"], split.records[0].areas) == (3, None)


@pytest.mark.parametrize(
    "shape",
    [
        format_element("polygon", x1=25, y1=20, x2=40, y2=24, x3=25, y3=28, x4=10, y4=24),
        format_element("bndbox", x0=25, y0=20, x1=40, y1=24, x2=25, y2=28, x3=10, y3=24),
        f"<polygon>{''.join(format_element('pt', x=x, y=y) for x, y in [(10, 20), (40, 20), (20, 28)])}</polygon>",
        format_element("robndbox", cx=25, cy=24, w=8, h=30, angle=math.pi / 2),
        format_element(
            "robndbox", x_left_top=10, y_left_top=20, x_right_top=40, y_right_top=22, x_left_bottom=12, y_left_bottom=28
        ),
        format_element("bndbox", xmin=21, ymin=9, xmax=29, ymax=39)
        + f"<attributes>{format_element('attribute', name='rotation', value=90.0)}</attributes>",
    ],
)
def test_voc_reader_encloses_rotated_boxes(tmp_path, shape):
    assert read_voc_shape(tmp_path, shape) == [[10, 20, 40, 28]]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (format_element("robndbox", cx=25, cy=24, w=8, h=30, angle=45), "45 for <angle>, which must be in radians"),
        (format_element("polygon", x1=1, y1=2, x2=3, y2=4, x3=5), "3 x and 2 y values"),
    ],
)
def test_voc_reader_rejects_invalid_rotated_boxes(tmp_path, shape, message):
    with pytest.raises(SkyablateError, match=rf"a\.xml, line 1: .*{message}"):
        read_voc_shape(tmp_path, shape)


def test_coco_reader_encloses_a_box_with_a_rotation_attribute(tmp_path):
    document = build_coco_document({"a": [("car", 21, 9, 8, 30), BOX]})
    for annotation, degrees in zip(document["annotations"], ("90.0", 0.0), strict=True):
        annotation["attributes"] = {"rotation": degrees}
    write_noise_image(tmp_path / "a.jpg")
    path = write_file(tmp_path / "labels.json", json.dumps(document))
    assert extract_boxes(coco.read("val", str(path), val_share=0)) == {"a": [BOX, BOX]}


def test_enclose_rotated_box_equals_the_extent_of_the_rotated_corners():
    for x, y, width, height, angle in np.random.default_rng(0).uniform(0, 7, (50, 5)):
        corners = (
            x + 1j * y + np.exp(1j * angle) * (width * np.array([[1], [-1]]) + 1j * height * np.array([1, -1])) / 2
        )
        expected = [corners.real.min(), corners.imag.min(), corners.real.max(), corners.imag.max()]
        assert enclose_rotated_box(x, y, width, height, angle) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("row", ["0 .25 .24 .3 .08 17", "0 .25 .24 .3 .08 -1", "0 .1 .2 .4 .2 .4 .28 .1 .28 17"])
def test_yolo_reader_ignores_track_ids(tmp_path, row):
    assert extract_boxes(read_yolo_file(tmp_path, "names: [car]", f"{row}\n0 .25 .24 .3 .08")) == {"a": [BOX, BOX]}


@pytest.mark.parametrize("num_classes", ["", "nc: 2", "nc: 9", "nc: 80"])
def test_yolo_reader_reads_gaps_in_class_ids(tmp_path, num_classes):
    split = read_yolo_file(tmp_path, f"names: {{8: bus, 3: car}}\n{num_classes}", "3 .25 .24 .3 .08\n8 .5 .5 .1 .1")
    assert (split.classes, split.records[0].labels.tolist()) == (("car", "bus"), [0, 1])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("names: {0: car, 4000000000: bus}", "integers from 0 to 99"),
        ("nc: 1000000000", "from 1 to 100"),
        ("names:" + "\n- a" * 101, "101 classes; the limit is 100"),
        ("names:" + "\n- a" * 1_000_000, "too many entries. The limit is 100 classes"),
    ],
    ids=["id", "nc", "names", "huge"],
)
def test_yolo_reader_checks_the_class_limit_in_the_config(tmp_path, monkeypatch, config, message):
    monkeypatch.setattr("skyablate.data.readers.yolo_yaml.MAX_CLASSES", 100)
    with pytest.raises(SkyablateError, match=rf"data\.yaml.*{message}"):
        read_yolo_file(tmp_path, config, "")


@pytest.mark.parametrize("data_format", ["yolo", "voc", "coco"])
@pytest.mark.parametrize(
    ("image_stem", "label_stem"),
    [
        (NAME, quote(NAME)),
        (quote(NAME), NAME),
        (NAME, f"0a1b2c3d-{quote(NAME)}"),
        (NAME, quote(f"photos\\{NAME}")),
        (unicodedata.normalize("NFD", NAME), NAME),
    ],
)
def test_readers_match_respelled_names(tmp_path, data_format, image_stem, label_stem):
    write_noise_image(tmp_path / f"images/{image_stem}.jpg")
    name, text = {
        "yolo": (f"labels/{label_stem}.txt", format_yolo_labels([BOX])),
        "voc": (f"annotations/{label_stem}.xml", format_voc_labels([BOX])),
        "coco": ("result.json", json.dumps(build_coco_document({label_stem: [BOX]}))),
    }[data_format]
    write_file(tmp_path / name, text)
    assert READERS[data_format]("val", str(tmp_path), val_share=0).records[0].boxes.tolist() == [[10, 20, 40, 28]]


def test_yolo_reader_never_takes_the_label_file_of_another_image(tmp_path):
    for stem in ("a b", "a%20b"):
        write_noise_image(tmp_path / f"images/{stem}.jpg")
    write_file(tmp_path / "labels/a%20b.txt", format_yolo_labels([BOX]))
    records = yolo.read("val", str(tmp_path), val_share=0).records
    assert {record.name: len(record.boxes) for record in records} == {"a b": 0, "a%20b": 1}
