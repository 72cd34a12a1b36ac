import shutil

import pytest
from PIL import Image

from skyablate.data.readers.visdrone import read, read_split_directory
from skyablate.errors import SkyablateError

VALID_LABELS = "10,20,30,40,1,4,0,0\n5,6,7,8,1,10,0,1\n"


def write_split(directory, labels=VALID_LABELS):
    for name in ("images", "annotations"):
        (directory / name).mkdir(parents=True)
    Image.new("RGB", (100, 80)).save(directory / "images/a.jpg")
    (directory / "annotations/a.txt").write_bytes(labels if isinstance(labels, bytes) else labels.encode())
    return directory


def read_labels(directory, labels):
    (record,) = read_split_directory(write_split(directory, labels), "val").records
    return record


def test_visdrone_reader_keeps_boxes_unrepaired_and_separates_ignored_regions(tmp_path):
    rows = [
        "10,20,30,0,1,1,0,0",  # no height
        "91,70,10,11,1,10,1,0",  # extends past the image
        "91,70,10,11,1,10,1,0",  # a duplicate
        "0,0,50,40,0,0,0,0",  # an ignored region
        "1,2,3,4,0,11,0,0",  # others
        "60,5,8,9,0,4,0,0",  # a car that is excluded from scoring
    ]
    split = read_split_directory(write_split(tmp_path, "\n".join(rows)), "val")
    (record,) = split.records
    assert record.boxes.tolist() == [[10, 20, 40, 20], [91, 70, 101, 81], [91, 70, 101, 81]]
    assert [split.classes[label] for label in record.labels] == ["pedestrian", "motor", "motor"]
    assert record.ignored_regions.tolist() == [[0, 0, 50, 40], [60, 5, 68, 14]]
    assert (record.name, record.image.width, record.image.height, split.is_visdrone) == ("a", 100, 80, True)


@pytest.mark.parametrize(
    "labels",
    [
        pytest.param(VALID_LABELS.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(VALID_LABELS.replace("\n", "\r"), id="CR"),
        pytest.param("\ufeff" + VALID_LABELS, id="BOM"),
        pytest.param(VALID_LABELS.replace("\n", ",\r\n", 1), id="trailing comma"),
        pytest.param("\n" + VALID_LABELS.replace("\n", "\n \n,,,,,,,\n"), id="blank lines"),
        pytest.param(" " + VALID_LABELS.replace(",", " ,\t"), id="spaces"),
        pytest.param(VALID_LABELS.replace(",", ".0,"), id="decimals"),
        pytest.param(VALID_LABELS.replace(",", "\t"), id="tabs"),
        pytest.param(VALID_LABELS.replace(",", ";").replace("20", '"20"'), id="semicolons and quotes"),
        pytest.param(VALID_LABELS.rstrip(), id="no final newline"),
    ],
)
def test_visdrone_reader_tolerates_formatting_variants(tmp_path, labels):
    record = read_labels(tmp_path, labels)
    assert (record.boxes.tolist(), record.labels.tolist()) == ([[10, 20, 40, 60], [5, 6, 12, 14]], [3, 9])


@pytest.mark.parametrize("labels", ["", "\r\n", "\ufeff"])
def test_visdrone_reader_reads_empty_file_as_no_objects(tmp_path, labels):
    record = read_labels(tmp_path, labels)
    assert (record.boxes.shape, record.labels.shape, record.ignored_regions.shape) == ((0, 4), (0,), (0, 4))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b"1,0,10,20,30,40,1,4,0,0", "video"),
        (b"3 0.5 0.5 0.1 0.1", "YOLO"),
        (b"10,20,30,40,1,4,0", "7 columns"),
        (b"10,5;20;30;40;1;4;0;0", "comma-separated"),
        (b'"10,20,30,40,1,4,0,0\n1",2,3,4,1,4,0,0', "not a number"),
        (b"10,20,,40,1,4,0,0", "not a number"),
        (b"10,20,30,40,1,car,0,0", "not a number"),
        (b"10,20,NaN,40,1,4,0,0", "not a finite number"),
        (b"-1,-1,-1,-1,1,4,0,0", "negative width"),
        (b"10,20,30,40,1,12,0,0", "unknown category"),
        (b"10,20,30,40,1,-1,0,0", "unknown category"),
        (b"10,20,30,40,1,4.5,0,0", "unknown category"),
        ("汽车".encode("gbk"), "Save it as UTF-8"),
    ],
)
@pytest.mark.parametrize(("preceding_text", "line_number"), [("", 1), (VALID_LABELS + "\r\n", 4)])
def test_visdrone_reader_reports_file_line_and_cause_of_malformed_row(
    tmp_path, row, cause, preceding_text, line_number
):
    with pytest.raises(SkyablateError, match=rf"a\.txt, line {line_number}: .*{cause}"):
        read_labels(tmp_path, preceding_text.encode() + row)


@pytest.mark.parametrize(
    ("extra_file", "message"),
    [
        ("images/b.jpg", r"b\.jpg has no label file .*b\.txt"),
        ("annotations/b.txt", r"b\.txt has no image"),
        ("images/a.png", r"a\.jpg and a\.png differ only in their extension"),
    ],
)
def test_visdrone_reader_rejects_unpaired_images_and_labels(tmp_path, extra_file, message):
    (write_split(tmp_path) / extra_file).touch()
    with pytest.raises(SkyablateError, match=message):
        read_split_directory(tmp_path, "val")


def test_visdrone_reader_skips_system_files(tmp_path):
    write_split(tmp_path)
    for name in ("images/._a.jpg", "images/Thumbs.db", "annotations/._a.txt", "annotations/.DS_Store"):
        (tmp_path / name).write_bytes(b"\x00\x05\x16\x07\xff")
    assert [record.name for record in read_split_directory(tmp_path, "val").records] == ["a"]


@pytest.mark.parametrize(
    ("split", "directory"),
    [
        ("train", "VisDrone2019-DET-train"),
        ("train", "VisDrone2019-DET-train/VisDrone2019-DET-train"),
        ("val", "VisDrone2018-DET-val"),
        ("val", "val"),
        ("test", "VisDrone2021-DET-test-dev"),
        ("test", "test"),
    ],
)
def test_visdrone_reader_finds_splits_by_common_directory_names(tmp_path, split, directory):
    root = tmp_path / "无人机 (1)"
    write_split(root / directory)
    for unrelated_name in ("VisDrone2019-DET-test-challenge", "VisDrone2019-VID-val", "__MACOSX"):
        (root / unrelated_name).mkdir()
    (root / "VisDrone2019-DET-train.zip").touch()
    loaded_split = read(split, str(root))
    assert (loaded_split.name, loaded_split.records[0].image.path) == (split, root / directory / "images/a.jpg")


@pytest.mark.parametrize(
    ("split", "root", "message"),
    [
        ("val", "nowhere", "no directory .*nowhere"),
        ("test", ".", "contains no directory VisDrone2019-DET-test-dev"),
        ("val", "val", "pass its parent directory"),
        ("val", ".", "more than one val split"),
        ("train", ".", "no directory .*annotations"),
        ("valid", ".", "Did you mean 'val'"),
    ],
)
def test_visdrone_reader_explains_wrong_directory_or_split(tmp_path, split, root, message):
    write_split(tmp_path / "val")
    write_split(tmp_path / "VisDrone2019-DET-val")
    (tmp_path / "train/images").mkdir(parents=True)
    with pytest.raises(SkyablateError, match=message):
        read(split, str(tmp_path / root))


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("split", "image_count", "box_count"), [("train", 512, 33574), ("val", 98, 7940), ("test", 10, 795)]
)
@pytest.mark.slow
def test_visdrone_reader_gives_known_counts_on_real_sample(real_data, split, image_count, box_count):
    records = read(split, str(real_data / "visdrone-sample")).records
    assert (len(records), sum(len(record.labels) for record in records)) == (image_count, box_count)


@pytest.mark.real_data
def test_visdrone_reader_keeps_every_object_of_unusual_real_label_files(real_data, tmp_path):
    files = sorted((real_data / "visdrone-odd-labels").glob("*.txt"))
    assert files
    write_split(tmp_path)
    for file in files:
        shutil.copyfile(file, tmp_path / "annotations/a.txt")
        categories = [int(line.split(",")[5]) for line in file.read_text().split()]
        (record,) = read_split_directory(tmp_path, "train").records
        assert (record.labels + 1).tolist() == [category for category in categories if 1 <= category <= 10]
