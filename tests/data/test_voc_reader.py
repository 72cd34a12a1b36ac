import pytest

from data.dataset_writers import (
    MINIMAL_SPLITS,
    TRAIN,
    TWO_BOXES,
    VAL,
    extract_boxes,
    format_voc_labels,
    write_dataset,
    write_file,
    write_layout,
    write_noise_image,
)
from skyablate.data.readers import coco, hit_uav, voc, voc_xml
from skyablate.errors import SkyablateError
from skyablate.records import EVERY_CLASS

VALID_XML = format_voc_labels(TWO_BOXES)


def format_roboflow_labels(boxes):
    shifted = [(name, x + 1, y + 1, w, h) for name, x, y, w, h in boxes]
    return format_voc_labels(shifted, "<source><database>roboflow.com</database></source>")


LAYOUTS = {
    "the devkit": (
        "VOCdevkit/VOC2012/JPEGImages/{stem}.jpg",
        "VOCdevkit/VOC2012/Annotations/{stem}.xml",
        format_voc_labels,
        {
            "VOCdevkit/VOC2012/ImageSets/Main/trainval.txt": "\n".join(TRAIN | VAL),
            "VOCdevkit/VOC2012/ImageSets/Main/val.txt": "\r\n".join(VAL),
            "VOCdevkit/VOC2012/ImageSets/Main/car_val.txt": "v0  1\nv2 -1",
            "VOCdevkit/VOC2012/SegmentationClass/v0.png": "",
        },
    ),
    "Roboflow": ("{split}/{stem}.jpg", "{split}/{stem}.xml", format_roboflow_labels, {}),
    "labelImg, with the images renamed since": (
        "images/{split}/{stem}.JPG",
        "xml/{split}/{stem}.xml",
        lambda boxes: format_voc_labels(boxes, "<filename>v0.JPG</filename><path>C:\\old\\v0.JPG</path>"),
        {"images/val/v0.JPG.aux.xml": "<PAMDataset/>"},
    ),
}


@pytest.fixture
def root(tmp_path):
    return write_dataset(tmp_path, "voc", MINIMAL_SPLITS)


def read_val(root, text=None, **options):
    if text is not None:
        write_file(root / "Annotations/v0.xml", text)
    return voc.read("val", str(root), **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_voc_reader_reads_each_tools_layout(tmp_path, layout):
    *patterns, files = LAYOUTS[layout]
    write_layout(tmp_path, *patterns)
    for name, text in files.items():
        write_file(tmp_path / name, text)
    train, val = (voc.read(name, str(tmp_path)) for name in ("train", "val"))
    assert (extract_boxes(train), extract_boxes(val), val.notes) == (TRAIN, VAL, ())


def test_voc_reader_orders_classes_by_names_then_labelmap_then_alphabetically(root):
    assert read_val(root).classes == ("car", "pedestrian")
    write_file(
        root / "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\npedestrian:1,2,3::\nvan:::\ncar:::"
    )
    assert read_val(root).classes == ("pedestrian", "van", "car")
    assert read_val(root, names=["bus", "car", "pedestrian"]).records[0].labels.tolist() == [1, 2]
    with pytest.raises(SkyablateError, match=r"t0\.xml has the class 'car'.*Did you mean 'cars'"):
        read_val(root, names=["cars", "pedestrian"])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + VALID_XML.replace("\n", "\r\n\r\n\t"),
        ('<?xml version="1.0" encoding="UTF-16"?>' + VALID_XML).encode("utf-16"),
        VALID_XML.replace("<xmin>10<", "<xmin>\n 10.0 <").replace(">car<", "> car\n<"),
        "<!-- checked -->" + VALID_XML,
        format_voc_labels(TWO_BOXES, size=(0, 0)),
        VALID_XML.replace("</name>", "</name><part><name>wheel</name><bndbox><xmin>1</xmin></bndbox></part>"),
    ],
    ids=["BOM and CRLF", "UTF-16", "padded decimals", "comment", "no size", "parts"],
)
def test_voc_reader_tolerates_formatting_variants(root, text):
    assert extract_boxes(read_val(root, text)) == MINIMAL_SPLITS["val"]


def test_voc_reader_makes_difficult_and_dont_care_objects_crowds(root):
    boxes = [("行人", 1, 2, 3, 4), ("car", 5, 5, 9, 9, "<difficult>1</difficult>"), ("DontCare", 20, 20, 10, 10)]
    split = read_val(root, format_voc_labels(boxes))
    assert (split.classes, extract_boxes(split)) == (("car", "pedestrian", "行人"), {"v0": boxes[:1]})
    assert split.records[0].ignored_regions.tolist() == [[5, 5, 14, 14], [20, 20, 30, 30]]
    assert split.records[0].crowd_labels.tolist() == [0, EVERY_CLASS]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_XML.replace("<xmin>61</xmin>", ""), "line 3: this object has no <xmin>"),
        (VALID_XML.replace(">61<", ">61,5<"), "line 3: this object has '61,5' for <xmin>"),
        (VALID_XML.replace("pedestrian", ""), "line 3: this object has no <name>"),
        (VALID_XML.replace("car</name>", "car</name><difficult>hard</difficult>"), "line 2: .*<difficult>"),
        (VALID_XML.replace("bndbox", "circle"), "line 2: this object has no <bndbox>"),
        (VALID_XML[:-30], "line 3: this is not valid XML"),
        (VALID_XML.replace("car", "汽车").encode("gbk"), "line 2: .*UTF-8"),
        (('<?xml version="1.0" encoding="gbk"?>' + VALID_XML).encode("gbk"), "line 1: .*UTF-8"),
    ],
)
def test_voc_reader_reports_file_line_and_cause_of_invalid_label(root, text, message):
    with pytest.raises(SkyablateError, match=rf"v0\.xml, {message}"):
        read_val(root, text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "entities",
    [
        '<!ENTITY e0 "ha">' + "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9)),
        '<!ENTITY e9 SYSTEM "t0.xml">',
    ],
    ids=["bomb", "another file"],
)
def test_voc_reader_rejects_xml_entities_before_expansion(root, entities, encoding):
    text = f"<!DOCTYPE annotation [{entities}]>{VALID_XML.replace('car', '&e9;')}"
    with pytest.raises(SkyablateError, match=r"v0\.xml declares XML entities"):
        read_val(root, text.encode(encoding))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("Annotations/lost.xml", VALID_XML, r"lost\.xml has no image"),
        ("ImageSets/Main/val.txt", "v0\n\nv9\n", r"val\.txt, line 3: there is no image 'v9'"),
        ("Annotations/v0.xml", format_voc_labels(TWO_BOXES, size=(192, 128)), "as 192x128, but .* is 96x64. .*resized"),
    ],
)
def test_voc_reader_rejects_labels_that_do_not_match_images(root, file, content, message):
    write_file(root / file, content)
    with pytest.raises(SkyablateError, match=message):
        read_val(root)


def test_voc_cache_is_used_until_a_file_changes_or_it_is_corrupt(root, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("SKYABLATE_CACHE", str(cache := tmp_path_factory.mktemp("cache")))
    write_file(root / "JPEGImages/v0.jpg.aux.xml", "<PAMDataset/>")
    read_val(root, format_voc_labels([*TWO_BOXES, ("行人", 5, 5, 9, 9, "<difficult>1</difficult>")]))
    with monkeypatch.context() as patch:
        patch.setattr(voc_xml, "_read_fields", lambda path: pytest.fail("parsed again"))
        cached_split = read_val(root)
    assert (extract_boxes(cached_split), cached_split.records[0].crowd_labels.tolist()) == (MINIMAL_SPLITS["val"], [2])
    assert extract_boxes(read_val(root, format_voc_labels(TWO_BOXES[:1]))) == {"v0": TWO_BOXES[:1]}
    (cache_path,) = cache.glob("voc-labels/*.json")
    cache_path.write_bytes(cache_path.read_bytes()[:-50])
    assert extract_boxes(read_val(root)) == {"v0": TWO_BOXES[:1]}


def test_voc_reader_reads_image_without_xml_as_background(tmp_path):
    write_layout(tmp_path, "{split}/{stem}.jpg", "{split}/{stem}.xml", format_voc_labels, MINIMAL_SPLITS)
    write_noise_image(tmp_path / "val/sky.jpg")
    split = read_val(tmp_path)
    assert extract_boxes(split) == {"sky": [], "v0": TWO_BOXES}
    assert "count as background: val/sky.jpg" in split.notes[0]


def test_hit_uav_reader_keeps_class_order_and_selects_axis_aligned_boxes(tmp_path):
    splits = {"train": {"a": [("Car", 1, 1, 5, 5)]}, "val": {"b": [("Bicycle", 1, 1, 5, 5), ("DontCare", 9, 9, 5, 5)]}}
    write_dataset(tmp_path / "normal_xml", "voc", splits)
    write_file(tmp_path / "rotate_xml/Annotations/b.xml", VALID_XML.replace("bndbox", "robndbox"))
    split = hit_uav.read("val", str(tmp_path))
    assert split.classes == ("Person", "Car", "Bicycle", "OtherVehicle")
    assert (split.records[0].labels.tolist(), split.records[0].crowd_labels.tolist()) == ([2], [EVERY_CLASS])


@pytest.mark.real_data
@pytest.mark.slow
def test_hit_uav_xml_and_json_have_identical_boxes(real_data):
    root = real_data / "hit-uav-sample"
    train, val = (hit_uav.read(name, str(root)) for name in ("train", "val"))
    assert (len(train.records), len(val.records)) == (339, 145)
    text = "".join(path.read_text() for path in (root / "Annotations").iterdir())
    records = train.records + val.records
    crowd_count = text.count("<name>DontCare<") + text.count("<difficult>1<")
    assert sum(len(record.ignored_regions) for record in records) == crowd_count
    assert sum(len(record.boxes) for record in records) == text.count("<object>") - crowd_count
    json_boxes = extract_boxes(coco.read("val", str(real_data / "formats/coco-other-keys"), val_share=0))
    common_boxes = {name: boxes for name, boxes in extract_boxes(val).items() if name in json_boxes}
    assert common_boxes and all(sorted(boxes) == sorted(json_boxes[name]) for name, boxes in common_boxes.items())
