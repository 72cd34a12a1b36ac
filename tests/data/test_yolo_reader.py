import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data.dataset_writers import (
    MINIMAL_SPLITS,
    TRAIN,
    TWO_BOXES,
    VAL,
    extract_boxes,
    format_yolo_labels,
    write_dataset,
    write_file,
    write_layout,
    write_noise_image,
)
from skyablate.data.readers import yolo
from skyablate.data.readers.visdrone import CLASSES
from skyablate.data.readers.yolo import read_labels
from skyablate.errors import SkyablateError

NAMES_YAML = f"names: {list(CLASSES)}\n"
CLASS_LIST = "\n".join(CLASSES)
VALID_LABELS = format_yolo_labels(TWO_BOXES)
DEFAULT_PATTERNS = "images/{split}/{stem}.jpg", "labels/{split}/{stem}.txt"


def format_image_list(pattern, images):
    return "".join(f"{pattern.format(stem)}\n" for stem in images)


ROBOFLOW_YAML = "train: ../train/images\nval: ../val/images\ntest: ../test/images\nnc: 10\nroboflow:\n  project: cars\n"
LAYOUTS = {
    "Ultralytics, with another machine's path": (
        *DEFAULT_PATTERNS,
        {"data.yaml": f"path: C:\\sets\\cars\ntrain: images\\train\nval: images\\val\ntest:\n{NAMES_YAML}"},
    ),
    "absolute paths of another machine": (
        *DEFAULT_PATTERNS,
        {"cars.yml": f"train: /content/cars/images/train/\nval: [/content/cars/images/val]\n{NAMES_YAML}"},
    ),
    "Roboflow": (
        "{split}/images/{stem}.jpg",
        "{split}/labels/{stem}.txt",
        {"data.yaml": ROBOFLOW_YAML + NAMES_YAML},
    ),
    "CVAT's YOLO 1.1": (
        "obj_{split}_data/{stem}.jpg",
        "obj_{split}_data/{stem}.txt",
        {
            "obj.names": CLASS_LIST,
            "train.txt": format_image_list("data/obj_train_data/{}.jpg", TRAIN),
            "Validation.txt": format_image_list("data/obj_val_data/{}.jpg", VAL),
        },
    ),
    "CVAT's Ultralytics YOLO": (
        *DEFAULT_PATTERNS,
        {
            "data.yaml": f"path: .\nTrain: Train.txt\nValidation: Validation.txt\nnames: {dict(enumerate(CLASSES))}",
            "Train.txt": format_image_list("data/images/train/{}.jpg", TRAIN),
            "Validation.txt": format_image_list("data/images/val/{}.jpg", VAL),
        },
    ),
    "list files over one directory": (
        "images/{stem}.JPG",
        "labels/{stem}.txt",
        {
            "data.yaml": f"train: a.txt\nval: b.txt\n{NAMES_YAML}",
            "a.txt": format_image_list("./images/{}.JPG", TRAIN),
            "b.txt": format_image_list("D:\\cars\\images\\{}.JPG\r", VAL),
        },
    ),
    "labelImg": (
        "{split}/{stem}.png",
        "{split}/{stem}.txt",
        {"train/classes.txt": CLASS_LIST, "val/classes.txt": CLASS_LIST},
    ),
    "nested in the archive's directory": (
        *(f"cars/{pattern}" for pattern in DEFAULT_PATTERNS),
        {"cars/data.yaml": f"train: images/train\nval: images/val\n{NAMES_YAML}"},
    ),
}


@pytest.fixture
def root(tmp_path):
    return write_dataset(tmp_path, "yolo", MINIMAL_SPLITS)


def read_val(root, text=None, **options):
    if text is not None:
        write_file(root / "labels/val/v0.txt", text)
    return yolo.read("val", str(root), **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_yolo_reader_reads_each_tools_layout(tmp_path, layout):
    image_pattern, label_pattern, files = LAYOUTS[layout]
    write_layout(tmp_path, image_pattern, label_pattern, format_yolo_labels)
    for name, text in files.items():
        write_file(tmp_path / name, text)
    train, val = (yolo.read(name, str(tmp_path)) for name in ("train", "val"))
    assert (extract_boxes(train), extract_boxes(val)) == (TRAIN, VAL)
    assert (val.classes, val.notes) == (CLASSES, ())


def test_yolo_reader_reads_unsplit_label_studio_export(tmp_path):
    write_layout(tmp_path, "images/{stem}.jpg", "labels/{stem}.txt", format_yolo_labels)
    write_file(tmp_path / "classes.txt", CLASS_LIST)
    write_file(tmp_path / "notes.json", '{"categories": [{"id": 0, "name": "pedestrian"}]}')
    assert extract_boxes(read_val(tmp_path, val_share=0)) == TRAIN | VAL


def test_yolo_reader_accepts_yaml_outside_dataset(root, tmp_path_factory):
    path = write_file(
        tmp_path_factory.mktemp("configs") / "a.yaml",
        f"path: {root}\ntrain: images/train\nval: images/val\n{NAMES_YAML}",
    )
    assert extract_boxes(read_val(path)) == MINIMAL_SPLITS["val"]


@pytest.mark.parametrize(
    "text",
    [
        VALID_LABELS.replace("\n", "\r\n"),
        VALID_LABELS.replace("\n", "\r"),
        "\ufeff" + VALID_LABELS,
        VALID_LABELS.replace(" ", "\t"),
        VALID_LABELS.replace(" ", "   ").replace("\n", " \n\n \n").rstrip(),
        "3.0" + VALID_LABELS[1:],
        "\n".join(" ".join(f"{float(token):.18e}" for token in line.split()) for line in VALID_LABELS.splitlines()),
    ],
    ids=["CRLF", "CR", "BOM", "tabs", "blank lines", "decimal class", "numpy.savetxt"],
)
def test_yolo_reader_tolerates_label_formatting_variants(root, text):
    assert extract_boxes(read_val(root, text)) == MINIMAL_SPLITS["val"]


def test_yolo_reader_keeps_class_names_as_strings(root):
    names = ["行人", "no", "010", "小汽车"]
    write_file(
        root / "data.yaml",
        f"\ufefftrain: images/train\r\n\r\nval: images/val\r\nnc: 4.0\r\nnames: [{', '.join(names)}]",
    )
    assert read_val(root).classes == tuple(names)


def test_yolo_reader_converts_polygon_and_pose_rows_to_boxes(root):
    assert extract_boxes(read_val(root, "3 0.25 0.5 0.5 0.25 0.75 0.5 0.5 1\n")) == {"v0": [("car", 24, 16, 48, 48)]}
    write_file(root / "data.yaml", f"train: images/train\nval: images/val\nkpt_shape: [2, 2]\n{NAMES_YAML}")
    assert extract_boxes(read_val(root)) == {"v0": [("car", 0, 24, 48, 16)]}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("3 0.5 0.5 0.1", "4 values"),
        ("3 0.5 0.5 0.1 0.1 0.9", "sixth value"),
        ("car 0.5 0.5 0.1 0.1", "not a number"),
        ("3 0,5 0,5 0,1 0,1", "commas"),
        ("3 nan 0.5 0.1 0.1", "finite"),
        ("3.5 0.5 0.5 0.1 0.1", "an integer"),
        ("-1 0.5 0.5 0.1 0.1", "an integer"),
        ("10 0.5 0.5 0.1 0.1", "unknown class"),
        ("3 48 32 10 10", "pixels"),
    ],
)
def test_yolo_reader_reports_file_line_and_cause_of_invalid_row(root, row, cause):
    with pytest.raises(SkyablateError, match=rf"v0\.txt, line 4: .*{cause}"):
        read_val(root, f"{VALID_LABELS}\n{row}\n")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("labels/val/v0.txt", VALID_LABELS.encode("utf-16"), r"v0\.txt, line 1: .*UTF-8"),
        ("data.yaml", "train: images/train\nnames: [行人]".encode("gbk"), r"data\.yaml, line 2: .*UTF-8"),
        ("data.yaml", "train: images/train\nnames:\n\t0: car", r"data\.yaml, line 3: .*not valid YAML"),
        ("data.yaml", f"train: images/train\nval: images/vall\n{NAMES_YAML}", "val is 'images/vall', which is not in"),
        ("data.yaml", f"train: images/train\nnc: 3\n{NAMES_YAML}", "nc is 3, but there are 10 names"),
        ("data.yaml", "train: images/train\nnames: {1: car, 2: bus}", "unknown class.* indices 1, 2"),
        ("data.yaml", f"train: images/train\nval: data.yaml\n{NAMES_YAML}", r"data\.yaml, line 1: there is no image"),
        ("images/val/v0.png", "", r"v0\.txt matches both .*v0\.jpg and .*v0\.png"),
    ],
)
def test_yolo_reader_reports_file_and_cause_of_invalid_dataset(root, file, content, message):
    write_file(root / file, content)
    with pytest.raises(SkyablateError, match=message):
        read_val(root)


def test_yolo_reader_notes_unpaired_images_and_labels(root):
    write_noise_image(root / "images/val/sky.jpg")
    write_file(root / "labels/val/lost.txt", VALID_LABELS)
    split = read_val(root)
    assert extract_boxes(split) == {"sky": [], "v0": TWO_BOXES}
    background_note, orphan_note = split.notes
    assert "count as background" in background_note and "sky.jpg" in background_note
    assert "have no image" in orphan_note and "lost.txt" in orphan_note


def test_yolo_reader_names_classes_by_index_unless_names_are_given(root):
    (root / "data.yaml").unlink()
    assert read_val(root).classes == ("0", "1", "2", "3")
    assert "data.names" in read_val(root).notes[0]
    assert read_val(root, names=["a", "b", "c", "车"]).classes == ("a", "b", "c", "车")


def test_yolo_reader_rejects_conflicting_class_lists(root):
    (root / "data.yaml").unlink()
    write_file(root / "labels/train/classes.txt", "car\nbus")
    write_file(root / "labels/val/classes.txt", "bus\ncar")
    with pytest.raises(SkyablateError, match="number the classes differently"):
        read_val(root)


FRACTIONS = st.floats(0, 1).map("{:.6f}".format)
TOKENS = FRACTIONS | st.sampled_from(["0", "1", "2.0", "-1", "7", "1e400", "nan", "x", "0,5", "#", "٣", "\x00"])


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(
    st.lists(
        st.lists(FRACTIONS, min_size=4, max_size=8).map(lambda values: ["1", *values]) | st.lists(TOKENS), max_size=3
    )
)
def test_read_labels_returns_valid_boxes_or_reports_the_line(tmp_path_factory, rows):
    path = write_file(tmp_path_factory.mktemp("any") / "a.txt", "\n".join(map(" ".join, rows)))
    try:
        boxes, labels = read_labels(path, np.arange(3))
    except SkyablateError as error:
        assert str(error).startswith(f"{path}, line ")
    else:
        assert labels.tolist() == [float(row[0]) for row in rows if row]
        assert np.isfinite(boxes).all() and (boxes[:, 2:] >= boxes[:, :2]).all()


@pytest.mark.parametrize(
    ("split_keys", "key", "other_key"),
    [
        ("train: images/train\nval: holdout/images", "val", "train"),
        ("train: day/images\nval: images/val", "train", "val"),
        ("train: day/images\nval: night/images", "train", "val"),
        ("train: list.txt\nval: holdout/images", "val", "train"),
    ],
)
def test_yolo_reader_does_not_resolve_missing_directory_to_another_split(root, split_keys, key, other_key):
    write_file(root / "list.txt", "images/train/t0.jpg")
    write_file(root / "data.yaml", f"{split_keys}\n{NAMES_YAML}")
    with pytest.raises(
        SkyablateError, match=f"{key} is '.*images', which is not in .* contains the images of {other_key}"
    ):
        read_val(root)


def test_yolo_reader_allows_declared_overlap_and_skips_missing_test_split(root):
    write_file(root / "data.yaml", f"train: /content/images\nval: /content/images\ntest: holdout/images\n{NAMES_YAML}")
    assert extract_boxes(read_val(root)) == MINIMAL_SPLITS["train"] | MINIMAL_SPLITS["val"]
    assert set(yolo.list_dataset(root).readers) == {"train", "val"}
    (note,) = read_val(root).notes
    assert "test is 'holdout/images', which is not in" in note


def test_yolo_reader_resolves_yolov5_path_from_parent_directory(tmp_path):
    write_dataset(tmp_path / "datasets/v", "yolo", MINIMAL_SPLITS)
    write_noise_image(tmp_path / "yolov5/data/images/val/bus.jpg")
    text = f"path: ../datasets/v\ntrain: images/train\nval: images/val\n{NAMES_YAML}"
    assert extract_boxes(read_val(write_file(tmp_path / "yolov5/data/v.yaml", text))) == MINIMAL_SPLITS["val"]
    with pytest.raises(SkyablateError, match=r"The key path resolves to .*gone/v, which is not a directory"):
        read_val(write_file(tmp_path / "yolov5/data/v.yaml", text.replace("datasets", "gone")))
