"""Behavior that all label formats share: val sampling, unusual images, system files and identical results."""

import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from data.dataset_writers import (
    SPLITS,
    TRAIN,
    TWO_BOXES,
    VAL,
    extract_boxes,
    format_voc_labels,
    format_yolo_labels,
    snapshot_directory,
    write_dataset,
    write_file,
    write_layout,
    write_noise_image,
)
from skyablate.builders import build_dataset
from skyablate.data.decoding import decode_image
from skyablate.data.images import describe_images
from skyablate.data.readers import coco, voc, yolo
from skyablate.data.readers.formats import detect_formats
from skyablate.data.readers.listing import DEFAULT_SPLIT_BY
from skyablate.data.readers.visdrone import CLASSES
from skyablate.errors import SkyablateError
from skyablate.inference.loading import resolve_for_evaluation
from skyablate.inference.sources import plan_sources, register_outputs
from skyablate.runs.job import JobFactory, read_split
from skyablate.runs.run_directory import RunDirectory
from skyablate.runs.store import list_runs
from support import compose_settings

FORMATS = ("visdrone", "yolo", "coco", "voc")
SHORT_RUN = ("budget=demo", "budget.narrow=0.125", "resolution=213", "epochs=1", "batch_size=8", "device=cpu")
RELEASE_RUN = Path(__file__).parents[1] / "fixtures/format_1/store/36767a876df3"


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """One dataset per format, with the metadata files that macOS, Windows and Jupyter create."""
    parent = tmp_path_factory.mktemp("无人机 (1)")
    for data_format in FORMATS:
        root = write_dataset(parent / data_format, data_format)
        for file in [path for path in root.rglob("*") if path.is_file()]:
            for name in (f"._{file.name}", ".DS_Store", "Thumbs.db", "desktop.ini", f".ipynb_checkpoints/{file.name}"):
                write_file(file.parent / name, b"\x00\x05\x16\x07\xff")
            write_file(root / "__MACOSX" / file.relative_to(root), b"\x00\x05\x16\x07\xff")
    return {data_format: parent / data_format for data_format in FORMATS}


def compose_data_settings(data_format, root, *overrides):
    return compose_settings(f"data={data_format}", f"data.root='{root}'", *overrides)


def get_image_names(split):
    return {record.name for record in split.records}


@pytest.mark.parametrize("data_format", FORMATS)
def test_readers_give_identical_records_and_formats_are_detected(datasets, data_format):
    assert detect_formats(datasets[data_format]) == [data_format]
    for split_name, expected in SPLITS.items():
        split = read_split(compose_data_settings(data_format, datasets[data_format]), split_name)
        assert (list(extract_boxes(split).items()), split.classes, split.notes) == (list(expected.items()), CLASSES, ())


@pytest.mark.parametrize(
    ("data_format", "actual_format"), [("yolo", "voc"), ("coco", "yolo"), ("voc", "coco"), ("visdrone", "voc")]
)
def test_reader_of_wrong_format_suggests_data_check(datasets, data_format, actual_format):
    with pytest.raises(SkyablateError, match=f"skyablate data check '.*{actual_format}'$"):
        read_split(compose_data_settings(data_format, datasets[actual_format]), "train")


@pytest.mark.slow
def test_train_gives_identical_weights_and_scores_for_all_formats(datasets, skyablate, tmp_path):
    before = snapshot_directory(datasets["voc"].parent)
    for data_format, root in datasets.items():
        result = skyablate("train", f"data={data_format}", f"data.root={root}", *SHORT_RUN, f"store={tmp_path}")
        assert result.status == 0, result.err
    # Run ids hash the data by content, so three formats share a run. VisDrone's differs by its official scores.
    first, second = list_runs(tmp_path)
    assert first.weights.read_bytes() == second.weights.read_bytes()
    scores = [json.loads((run.weights.parent / "result.json").read_text()) for run in (first, second)]
    assert scores[0]["confidence"] is not None
    for key in ("map50", "map50_95", "confidence", "false_detection_rate"):
        assert scores[0][key] == scores[1][key]
    assert snapshot_directory(datasets["voc"].parent) == before


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("data_format", "directory", "image_count"),
    [
        ("yolo", "formats/yolo-windows", 24),
        ("coco", "formats/coco-roboflow", 25),
        ("coco", "formats/coco-other-keys", 20),
        ("hit_uav", "hit-uav-sample", 484),
    ],
)
@pytest.mark.slow
def test_readers_accept_real_exported_datasets(real_data, data_format, directory, image_count):
    splits = [
        read_split(compose_data_settings(data_format, real_data / directory), split_name) for split_name in SPLITS
    ]
    assert len(set.union(*map(get_image_names, splits))) == image_count
    assert all(split.has_boxes for split in splits)
    image = splits[0].records[0].image
    assert decode_image(image.path).shape == (image.height, image.width, 3)


@pytest.mark.slow
@pytest.mark.real_data
def test_train_finishes_on_real_exported_dataset(real_data, skyablate, tmp_path):
    data_overrides = "data=yolo", f"data.root={real_data / 'formats/yolo-windows'}"
    result = skyablate("train", *data_overrides, *SHORT_RUN, "steps_per_epoch=1", f"store={tmp_path}")
    assert result.status == 0, result.err
    assert [run.get_state() for run in list_runs(tmp_path)] == ["finished"]


@pytest.mark.parametrize(("data_format", "reader"), [("yolo", yolo), ("coco", coco), ("voc", voc)])
@pytest.mark.parametrize("split_name", ["train", "val", "test"])
def test_val_split_is_sampled_from_single_split_with_a_note(tmp_path, data_format, reader, split_name):
    write_dataset(tmp_path, data_format, {split_name: TRAIN})
    splits = [reader.read(name, str(tmp_path)) for name in SPLITS]
    train, val = map(get_image_names, splits)
    assert (len(val), train | val, train & val) == (2, set(TRAIN), set())
    assert f"2 of its 10 {split_name} images are sampled for val" in splits[1].notes[0]


def test_read_split_prints_each_note_once(tmp_path, capsys):
    settings = compose_data_settings("yolo", write_dataset(tmp_path, "yolo", {"train": TRAIN}))
    for split_name in SPLITS:
        read_split(settings, split_name)
    assert capsys.readouterr().err.count("images are sampled for val") == 1


@pytest.mark.parametrize(
    ("reader", "suffix", "format_labels"), [(yolo, "txt", format_yolo_labels), (voc, "xml", format_voc_labels)]
)
def test_reader_rejects_split_named_directory_that_excludes_most_images(tmp_path, reader, suffix, format_labels):
    def read_val(directory, splits):
        root = write_layout(
            tmp_path / directory, "images/{split}/{stem}.jpg", "labels/{split}/{stem}." + suffix, format_labels, splits
        )
        return reader.read("val", str(root))

    with pytest.raises(SkyablateError, match=r"10 of the 12 labeled .* images/park\. Only images/train_station"):
        read_val("most", {"train_station": VAL, "park": TRAIN})
    assert "2 of the 12 labeled images" in " ".join(read_val("few", {"train": TRAIN, "park": VAL}).notes)


@pytest.mark.slow
def test_val_split_depends_on_split_seed_and_val_share_but_not_run_seed(tmp_path):
    root = write_dataset(tmp_path, "yolo", {"train": TRAIN})

    def sample_val(*overrides):
        return get_image_names(read_split(compose_data_settings("yolo", root, *overrides), "val"))

    assert sample_val() == sample_val("seed=1") != sample_val("data.split_seed=1")
    assert sample_val() < sample_val("data.val_share=0.5") and len(sample_val("data.val_share=0.5")) == 5
    with pytest.raises(SkyablateError, match=r"data\.val_share must be a fraction"):
        sample_val("data.val_share=20")


def test_val_split_keeps_copies_of_an_image_in_one_split(tmp_path):
    root = write_dataset(
        tmp_path, "yolo", {"train": {f"{stem}.rf.{copy}": TWO_BOXES for stem in "abc" for copy in "12"}}
    )
    for directory, suffix in (("images", "jpg"), ("labels", "txt")):
        shutil.copy(root / f"{directory}/train/a.rf.1.{suffix}", root / f"{directory}/train/copy.{suffix}")
    val_splits = {frozenset(get_image_names(yolo.read("val", str(root), split_seed=seed))) for seed in range(12)}
    assert val_splits == set(map(frozenset, [("a.rf.1", "a.rf.2", "copy"), ("b.rf.1", "b.rf.2"), ("c.rf.1", "c.rf.2")]))


def test_job_creation_leaves_val_images_out_of_train(tmp_path):
    shared_job, clean_job = (
        JobFactory()("row", "study", compose_data_settings("yolo", write_dataset(tmp_path / name, "yolo", splits)))
        for name, splits in (("shared", {"train": {**TRAIN, "v0": TWO_BOXES}, "val": VAL}), ("clean", SPLITS))
    )
    assert (shared_job.overlap.images, clean_job.overlap.images) == (1, 0)
    assert (get_image_names(shared_job.train), shared_job.run.id) == (
        get_image_names(clean_job.train),
        clean_job.run.id,
    )


def test_job_creation_refuses_val_that_equals_train(tmp_path):
    root = write_dataset(tmp_path, "yolo", {"train": TRAIN, "val": TRAIN})
    with pytest.raises(SkyablateError, match="10 of the 10 val images are also in train"):
        JobFactory()("row", "study", compose_data_settings("yolo", root))


@pytest.mark.parametrize("overrides", [[], ["data.root=moved"], ["data=coco", "data.root=converted"]])
def test_resolve_for_evaluation_keeps_split_by_of_a_run_without_the_key(tmp_path, overrides):
    run = RunDirectory(shutil.copytree(RELEASE_RUN, tmp_path / RELEASE_RUN.name))
    data_config = compose_data_settings("yolo", tmp_path).data
    assert data_config.pop("split_by") == "sequence"
    run.write_settings(run.read_settings().model_copy(update={"data": data_config}))
    source = resolve_for_evaluation(run.id, tmp_path, overrides)
    assert source.settings.data.get("split_by", DEFAULT_SPLIT_BY) == "image"


def test_reader_disambiguates_equal_stems_in_different_directories(tmp_path):
    write_dataset(tmp_path, "yolo", {"train": TRAIN, "val": {"day/0001": TWO_BOXES, "night/0001": TWO_BOXES[:1]}})
    assert extract_boxes(yolo.read("val", str(tmp_path))) == {
        "day/0001.jpg": TWO_BOXES,
        "night/0001.jpg": TWO_BOXES[:1],
    }


def test_reader_does_not_follow_symlink_cycle(tmp_path):
    write_dataset(tmp_path, "yolo")
    (tmp_path / "images/val/again").symlink_to(tmp_path / "images/val")
    assert extract_boxes(yolo.read("val", str(tmp_path))) == VAL


@pytest.mark.parametrize(
    ("output_directory", "has_yaml"), [("predictions", False), ("", False), ("images/val/drawn", True), ("", True)]
)
def test_reader_skips_predictions_inside_dataset(tmp_path, output_directory, has_yaml):
    root = write_dataset(tmp_path / "set", "yolo")
    if not has_yaml:
        (root / "data.yaml").unlink()
    write_noise_image(tmp_path / "new/images/val/new.jpg")
    (source,) = plan_sources([tmp_path / "new"], root / output_directory, True)
    write_noise_image(source.output_path)
    register_outputs([source], root / output_directory)
    assert get_image_names(yolo.read("val", str(root))) == set(VAL)


RAMP = np.array([[0, 51, 255]], np.uint8)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("gray.BMP", RAMP),
        ("alpha.PNG", np.dstack([RAMP, RAMP, RAMP, RAMP[:, ::-1]])),
        ("gray alpha.png", np.dstack([RAMP, RAMP[:, ::-1]])),
        ("widened.png", RAMP.astype(np.uint16) * 257),
        ("thermal.tif", RAMP.astype(np.uint16) + 29_000),
        ("celsius.tiff", RAMP.astype(np.float32) / 10 - 5),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_decode_image_keeps_contrast_for_every_pixel_format(tmp_path, name, pixels):
    Image.fromarray(pixels).save(write_file(tmp_path / name, ""))
    write_file((tmp_path / name).with_suffix(".txt"), "0 0.5 0.5 1 1")
    (record,) = yolo.read("val", str(tmp_path), val_share=0).records
    assert decode_image(record.image.path).tolist() == [[[0] * 3, [51] * 3, [255] * 3]]


@pytest.mark.slow
def test_exif_rotation_applies_to_labels_training_and_scoring(tmp_path, skyablate):
    stored = np.zeros((20, 40, 3), np.uint8)
    stored[:8, :8] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotate 90 degrees clockwise, so the white square is at the top right
    Image.fromarray(stored).save(write_file(tmp_path / "set/a.jpg", ""), exif=exif, quality=100)
    write_file(tmp_path / "set/a.txt", format_yolo_labels([("pedestrian", 12, 0, 8, 8)], size=(20, 40)))
    split = yolo.read("val", str(tmp_path / "set"), val_share=0)

    sample = build_dataset(compose_settings("budget=paper", "resolution=160", "augment=none"), split, 32)[0, 0]
    rows, columns = (sample.image[..., 0] > 200).nonzero()
    assert sample.boxes[0, :4] == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1.5)

    results_path = write_file(
        tmp_path / "a.json", '[{"image_id": "a", "category_id": 0, "bbox": [12, 0, 8, 8], "score": 1}]'
    )
    scores = json.loads(skyablate("score", tmp_path / "set", results_path, "--json").out)
    assert scores["coco"]["map50_95"] == pytest.approx(1)


@pytest.mark.slow
def test_train_and_data_check_name_truncated_jpeg_and_do_not_modify_it(tmp_path, skyablate):
    root = write_dataset(tmp_path / "set", "yolo")
    image_path = root / "images/train/t3.jpg"
    image_path.write_bytes(image_path.read_bytes()[: image_path.stat().st_size // 2])
    before = snapshot_directory(root)
    for command in (
        ["train", "data=yolo", f"data.root={root}", *SHORT_RUN, f"store={tmp_path}"],
        ["data", "check", root],
    ):
        result = skyablate(*command)
        assert result.status and str(image_path) in result.err and "truncated" in result.err
    assert snapshot_directory(root) == before


def write_png_header(path, size):
    """Write a small PNG whose header declares `size`."""
    content = write_noise_image(path).read_bytes()
    header = b"IHDR" + struct.pack(">II", *size) + content[24:29]
    return write_file(path, content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


@pytest.mark.parametrize("size", [(20_000, 12_501), (100_000, 100_000)])
def test_pixel_limit_is_enforced_from_the_header(tmp_path, size):
    write_png_header(tmp_path / "huge.png", size)
    write_file(tmp_path / "huge.txt", "0 0.5 0.5 1 1")
    for read_image in (
        lambda: yolo.read("val", str(tmp_path), val_share=0),
        lambda: decode_image(tmp_path / "huge.png"),
    ):
        with pytest.raises(SkyablateError, match=r"huge\.png has more than 250 million pixels"):
            read_image()


def test_describe_images_accepts_image_above_pillows_default_limit(tmp_path):
    (image,) = describe_images([write_png_header(tmp_path / "large.png", (20_000, 10_000))])
    assert image.size == (20_000, 10_000)
