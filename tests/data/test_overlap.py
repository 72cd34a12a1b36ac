"""Images and sequences that train shares with val, whether the dataset defines val or it is sampled."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from data.dataset_writers import TRAIN, TWO_BOXES, VAL, write_dataset
from skyablate.data.overlap import Overlap, remove_trained_images, separate_splits
from skyablate.data.readers import yolo
from skyablate.data.readers.val_split import sample_val_mask
from skyablate.data.sequences import find_frames
from skyablate.errors import SkyablateError
from skyablate.records import ImageFile, Record, Split

# Formatted with the index of a video and of a frame in it.
VIDEO_PATTERNS = [
    "{0:07}_{1:05}_d_{1:07}",
    "0_1{0}0_30_0_{1:05}",
    "harbor{0}_mp4-{1:04}_jpg.rf.{0}a{1}",
    "video{0}_frame_{1:04}",
    "clip_{0}_{1}",
    "DJI_004{0}_{1:06}",
    "site{0}_{1:04}",
    "M010{0}_img{1:06}",
    "task_{0}/obj_train_data/frame_{1:06}",
    "uav000001{0}_00000_v/{1:07}",
    "MOT17-0{0}/img1/{1:06}",
]
ORDINARY_PATTERNS = [
    "{1:06}",
    "img_{1:04}",
    "IMG_{1:04}",
    "image{1}",
    "DSC{1:05}",
    "200{0}_{1:06}",
    "IMG_2023010{0}_{1:06}",
    "COCO_train2014_{1:012}",
    "part{0}/{1:06}",
    "val{1:05}_00000",
    "{1:04}_jpg.rf.{1}",
    "car_{1:04}",
]


def make_record(name, digest=None, box_count=1):
    image = ImageFile(Path("/data", f"{name}.jpg"), 96, 64, digest or name)
    return Record(image, np.ones((box_count, 4)), np.zeros(box_count, np.int64), np.empty((0, 4)))


def make_split(split_name, names, digests=None):
    records = (make_record(f"{split_name}/{name}", (digests or {}).get(name)) for name in names)
    return Split(split_name, ("car",), tuple(records))


def sample_val_indices(records, fraction=0.2, seed=0, keep_sequences=True):
    frames = find_frames(records, ["car"]) if keep_sequences else [None] * len(records)
    return np.flatnonzero(sample_val_mask(records, frames, fraction, seed, Path())).tolist()


def test_separate_splits_returns_train_itself_without_overlap():
    train = make_split("train", "abc")
    assert separate_splits(train, make_split("val", "ab"))[0] is train
    assert separate_splits(train, train) == (train, Overlap())


def test_separate_splits_leaves_out_duplicates_and_augmented_copies():
    train = make_split("train", [*"abcde", "x_jpg.rf.1", "x_jpg.rf.2"], {"a": "same", "b": "same"})
    val = make_split("val", [*"fgh", "x_jpg.rf.3"], {"f": "same"})
    kept, overlap = separate_splits(train, val)
    assert ([record.name for record in kept.records], overlap) == (["c", "d", "e"], Overlap(4, 0, 0))
    assert [record.name for record in remove_trained_images(train, val).records] == ["g", "h", "x_jpg.rf.3"]


def test_separate_splits_refuses_a_mostly_shared_val():
    digests = {"a": "1", "b": "2"}
    with pytest.raises(SkyablateError, match=r"2 of the 3 val images .*val/a\.jpg, a copy of .*train/a\.jpg"):
        separate_splits(make_split("train", "abcd", digests), make_split("val", "abe", digests))


@pytest.mark.parametrize("pattern", VIDEO_PATTERNS)
def test_separate_splits_counts_shared_sequences(pattern):
    train = make_split("train", [pattern.format(video, frame) for video in range(4) for frame in range(5)])
    val = make_split("val", [pattern.format(video, frame) for video in (2, 3, 4) for frame in (5, 6, 7)])
    assert separate_splits(train, val)[1] == Overlap(images=0, sequences=2, sequence_images=6)


@pytest.mark.parametrize("pattern", [*ORDINARY_PATTERNS, "DJI_{1:04}"])
def test_separate_splits_finds_no_sequence_in_numbered_images(pattern):
    names = [pattern.format(index % 4, index) for index in range(60)]
    val = make_split("val", names[::5])
    assert separate_splits(make_split("train", sorted(set(names) - set(names[::5]))), val)[1] == Overlap()


def test_separate_splits_distinguishes_videos_that_both_start_at_frame_zero():
    names = [f"frame_{index:06}" for index in range(20)]
    assert separate_splits(make_split("train", names), make_split("val", names[:5]))[1] == Overlap()
    assert separate_splits(make_split("train", names[5:]), make_split("val", names[:5]))[1] == Overlap(0, 1, 5)


@pytest.mark.parametrize("pattern", [*VIDEO_PATTERNS, "site{0}/{1:04}", "10{0}MEDIA/DJI_{1:04}"])
def test_sample_val_mask_keeps_each_video_on_one_side(pattern):
    records = [make_record(pattern.format(video, frame)) for video in range(10) for frame in range(6)]
    assert sorted(np.bincount(np.array(sample_val_indices(records)) // 6, minlength=10)) == [0] * 8 + [6, 6]


@pytest.mark.parametrize("pattern", ORDINARY_PATTERNS)
def test_sample_val_mask_samples_numbered_images_individually(pattern):
    records = [make_record(pattern.format(index % 4, index)) for index in range(60)]
    assert sample_val_indices(records) == sample_val_indices(records, keep_sequences=False)


@pytest.mark.parametrize("pattern", ["frame_{}", "DJI_{:04}", "input_video_mp4-{:04}_jpg.rf.a"])
def test_sample_val_mask_takes_consecutive_frames_of_a_single_sequence(pattern):
    records = [make_record(pattern.format(index), box_count=int(index < 20)) for index in range(23)]
    assert sample_val_indices(records) == list(range(16, 23))
    assert sample_val_indices(records, seed=1) == list(range(12, 16))


def test_sample_val_mask_gives_both_sides_objects_and_cuts_only_a_dominant_video():
    rng = np.random.default_rng(0)
    for seed in range(100):
        sizes, fraction = rng.integers(2, 30, rng.integers(1, 6)), rng.choice([0.05, 0.2, 0.5])
        videos = np.repeat(np.arange(len(sizes)), sizes)
        records = [make_record(f"video{video}_{index}") for index, video in enumerate(videos)]
        is_val = np.isin(np.arange(len(videos)), sample_val_indices(records, fraction, seed))
        assert 0 < is_val.sum() < len(videos)
        assert sizes.max() > 0.85 * len(videos) or not set(videos[is_val]) & set(videos[~is_val])


def test_yolo_reader_keeps_the_val_split_of_a_config_without_split_by(tmp_path):
    write_dataset(tmp_path, "yolo", {"train": {f"video{index // 4}_{index}": TWO_BOXES for index in range(20)}})
    expected = ["video1_4", "video4_16", "video4_18", "video4_19"]  # what release 0.3.1 sampled
    assert [record.name for record in yolo.read("val", str(tmp_path)).records] == expected
    assert len({record.name[:6] for record in yolo.read("val", str(tmp_path), split_by="sequence").records}) == 1


@pytest.mark.slow
def test_data_check_reports_overlap_and_withholds_the_train_command(skyablate, tmp_path):
    splits = {"train": {**TRAIN, "clip_1": TWO_BOXES}, "val": {**VAL, "clip_2": TWO_BOXES, "t0": TRAIN["t0"]}}
    write_dataset(tmp_path, "yolo", splits)
    report = json.loads(skyablate("data", "check", tmp_path, "--json", "--no-sheet").out)
    assert report["shared_with_train"] == {"val": {"images": 1, "sequences": 1, "sequence_images": 1}}
    for kind in ("images", "labels"):
        shutil.copytree(tmp_path / kind / "train", tmp_path / kind / "val", dirs_exist_ok=True)
    result = skyablate("data", "check", tmp_path, "--json", "--no-sheet")
    assert (result.status, json.loads(result.out)["command"]) == (0, None)
    assert "Training is refused: 11 of the 15 val images are also in train" in result.out
