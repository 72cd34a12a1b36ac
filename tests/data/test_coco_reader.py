import json

import pytest

from data.dataset_writers import (
    MINIMAL_SPLITS,
    SPLITS,
    TRAIN,
    VAL,
    build_coco_document,
    extract_boxes,
    write_dataset,
    write_file,
    write_layout,
)
from skyablate.data.readers import coco
from skyablate.data.readers.visdrone import CLASSES
from skyablate.errors import SkyablateError
from skyablate.records import EVERY_CLASS

VAL_FILE = "annotations/instances_val2017.json"


def build_roboflow_document(images):
    document = build_coco_document(images)
    categories = document["categories"]
    parent = {"id": 0, "name": "drones", "supercategory": "none"}
    return document | {"categories": [parent, *({**category, "supercategory": "drones"} for category in categories)]}


def build_hit_uav_document(images):
    text = json.dumps(build_coco_document(images, first_id=0))
    return json.loads(text.replace('"annotations"', '"annotation"').replace('"file_name"', '"filename"'))


LAYOUTS = {
    "Roboflow": ("{split}/{stem}.jpg", "{split}/_annotations.coco.json", build_roboflow_document),
    "CVAT": ("images/{split}/{stem}.jpg", "annotations/instances_{split}.json", build_coco_document),
    "HIT-UAV": ("{split}/{stem}.jpg", "annotations/{split}.json", build_hit_uav_document),
    "Label Studio": (
        "{split}/images/{stem}.jpg",
        "{split}/result.json",
        lambda images: build_coco_document(images, "..\\..\\label-studio\\media\\upload\\3\\{}.jpg", first_id=0),
    ),
    "splits that number their classes differently": (
        "images/{stem}.jpg",
        "{split}.json",
        lambda images: build_coco_document(images, classes=CLASSES if images is TRAIN else CLASSES[::-1]),
    ),
}


@pytest.fixture
def root(tmp_path):
    return write_dataset(tmp_path, "coco", MINIMAL_SPLITS)


def read_val(root, text=None):
    if text is not None:
        write_file(root / VAL_FILE, text)
    return coco.read("val", str(root))


def build_modified_json(key, index=1, **values):
    """Return the val document as JSON, with `values` set in item `index` of the list `key`."""
    document = build_coco_document(MINIMAL_SPLITS["val"])
    document[key][index].update(values)
    return json.dumps(document)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_coco_reader_reads_each_tools_layout(tmp_path, layout):
    image_pattern, label_pattern, build_document = LAYOUTS[layout]
    write_layout(tmp_path, image_pattern)
    for split, images in SPLITS.items():
        write_file(tmp_path / label_pattern.format(split=split), json.dumps(build_document(images)))
    train, val = (coco.read(name, str(tmp_path)) for name in SPLITS)
    assert (extract_boxes(train), extract_boxes(val), val.classes) == (TRAIN, VAL, CLASSES)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + json.dumps(build_coco_document(MINIMAL_SPLITS["val"]), indent="\t").replace("\n", "\r\n\r\n"),
        build_modified_json("annotations", category_id=1.0, image_id="1", iscrowd=False),
        build_modified_json("annotations", bbox=["61", "7.0", "5", "11"], area=None),
        build_modified_json("annotations", segmentation=[[61, 7, 66, 7, 66, 18]]),
        build_modified_json("annotations", segmentation={"counts": [1, 2], "size": [64, 96]}),
        build_modified_json("images", 0, width=None, height=None),
    ],
    ids=["BOM, CRLF and tabs", "ids as decimals and text", "numbers as text", "polygon", "mask", "no size"],
)
def test_coco_reader_tolerates_formatting_variants(root, text):
    assert extract_boxes(read_val(root, text)) == MINIMAL_SPLITS["val"]


@pytest.mark.parametrize("flag", ["iscrowd", "ignore"])
def test_coco_reader_makes_flagged_object_a_crowd_of_its_class(root, flag):
    (record,) = read_val(root, build_modified_json("annotations", **{flag: 1})).records
    assert (record.labels.tolist(), record.crowd_labels.tolist()) == ([3], [0])
    assert record.ignored_regions.tolist() == [[61, 7, 66, 18]]


def test_coco_reader_makes_dont_care_category_a_crowd_of_every_class(root):
    split = read_val(root, build_modified_json("categories", 0, name="ignored regions"))
    assert (split.classes, split.records[0].crowd_labels.tolist()) == (CLASSES, [EVERY_CLASS])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (build_modified_json("annotations", bbox=[1, 2, 3]), r"annotations\[1\] \(id 2\) .*four numbers"),
        (build_modified_json("annotations", bbox=[-1, -1, -1, -1]), r"annotations\[1\] .*negative"),
        (build_modified_json("annotations", category_id=99), r"annotations\[1\] .*category_id 99, which is not among"),
        (build_modified_json("annotations", image_id=99), r"annotations\[1\] .*image_id 99, which is not among"),
        (build_modified_json("annotations", iscrowd="yes"), r"annotations\[1\] .*iscrowd"),
        (build_modified_json("annotations").replace('"bbox"', '"box"'), r"annotations\[0\] .*has no 'bbox'"),
        (build_modified_json("categories", id=1), "two of the categories have the id 1"),
        (build_modified_json("images", 0, file_name="lost.jpg"), r"the image 'lost\.jpg' \(id 1\) is not under"),
        (build_modified_json("images", 0, width=64, height=96), "as 64x96, .*EXIF"),
        ('{"images": [\n\n{"id": 1,', "line 3, column 10: .*truncated"),
        ('{"images": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[-24:],
)
def test_coco_reader_reports_file_item_and_cause_of_invalid_label(root, text, message):
    with pytest.raises(SkyablateError, match=rf"instances_val2017\.json.*{message}"):
        read_val(root, text)


def test_coco_reader_rejects_two_files_for_one_split_unless_root_names_one(root):
    second_path = write_file(root / "annotations/val_fixed.json", build_modified_json("annotations", bbox=[1, 2, 3, 4]))
    with pytest.raises(SkyablateError, match=r"Both .*val2017\.json and .*val_fixed\.json"):
        read_val(root)
    assert extract_boxes(coco.read("val", str(second_path), val_share=0))["v0"][1] == ("pedestrian", 1, 2, 3, 4)
