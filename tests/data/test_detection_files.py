from dataclasses import replace

import numpy as np
import pytest

from scoring_cases import make_detections, make_record, make_split
from skyablate.data.detection_files import (
    read_detections,
    read_visdrone_detections,
    save_detections,
    write_visdrone_detections,
)
from skyablate.errors import SkyablateError
from skyablate.records import Detections

SPLIT = make_split(make_record(name="无人机.1"), make_record(name="empty"))
DETECTIONS = [make_detections((1.5, 2, 30, 40.25, 0, 0.25), (5, 6, 7, 8, 9, 0.75)), make_detections()]


def read_results(directory, text):
    (directory / "a.txt").write_text(text)
    return read_visdrone_detections(directory, make_split(make_record(name="a")))[0]


def test_write_visdrone_detections_writes_file_per_image_sorted_by_score(tmp_path):
    write_visdrone_detections(tmp_path / "out", SPLIT, DETECTIONS)
    assert (tmp_path / "out/empty.txt").read_text() == ""
    assert np.loadtxt(tmp_path / "out/无人机.1.txt", delimiter=",").tolist() == [
        [5, 6, 7, 8, 0.75, 10, -1, -1],
        [1.5, 2, 30, 40.25, 0.25, 1, -1, -1],
    ]


def test_write_visdrone_detections_distinguishes_adjacent_float32_scores(tmp_path):
    scores = [float(np.nextafter(np.float32(0.001), np.float32(1))), float(np.float32(0.001))]
    write_visdrone_detections(
        tmp_path, SPLIT, [make_detections(*[(0, 0, 5, 5, 0, score) for score in scores]), make_detections()]
    )
    first, second = read_visdrone_detections(tmp_path, SPLIT)[0].scores
    assert first > second


def test_read_visdrone_detections_keeps_order_and_drops_others_category(tmp_path):
    detections = read_results(tmp_path, "1,2,3,4,0.1,1,-1,-1\n0,0,9,9,1,11,-1,-1\n5,6,7,8,0.9,10,-1,-1\n")
    assert detections.boxes.tolist() == [[1, 2, 4, 6], [5, 6, 12, 14]]
    assert (detections.scores.tolist(), detections.labels.tolist()) == ([0.1, 0.9], [0, 9])


def test_read_visdrone_detections_rejects_zero_based_classes(tmp_path):
    with pytest.raises(SkyablateError, match=r"a\.txt, line 3: .*add 1"):
        read_results(tmp_path, "1,2,3,4,0.5,3,-1,-1\n\n1,2,3,4,0.5,0,-1,-1\n")


def test_read_visdrone_detections_rejects_missing_result_file(tmp_path):
    (tmp_path / "无人机.1.txt").touch()
    with pytest.raises(SkyablateError, match=r"empty\.jpg has no result file"):
        read_visdrone_detections(tmp_path, SPLIT)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_save_detections_round_trips_exactly(tmp_path, dtype):
    values = np.random.default_rng(0).random((50, 5)).astype(dtype).astype(np.float64)
    detections = [Detections(values[:, :4], values[:, 4], np.arange(50) * 10), make_detections()]
    save_detections(tmp_path / "detections.npz", SPLIT, detections)
    loaded = read_detections(tmp_path / "detections.npz", SPLIT)
    for actual, expected in zip(loaded, detections, strict=True):
        for name, array in vars(expected).items():
            np.testing.assert_array_equal(getattr(actual, name), array, strict=True)


@pytest.mark.parametrize(
    ("other_split", "message"),
    [
        (replace(SPLIT, classes=("vehicle",)), "has the classes car, bus, van"),
        (replace(SPLIT, records=SPLIT.records[:1]), "empty is in only one"),
    ],
)
def test_read_detections_rejects_file_of_another_dataset(tmp_path, other_split, message):
    save_detections(tmp_path / "detections.npz", SPLIT, DETECTIONS)
    with pytest.raises(SkyablateError, match=message):
        read_detections(tmp_path / "detections.npz", other_split)


def test_read_detections_names_truncated_and_unrelated_files(tmp_path):
    save_detections(tmp_path / "complete.npz", SPLIT, DETECTIONS)
    (tmp_path / "truncated.npz").write_bytes((tmp_path / "complete.npz").read_bytes()[:-40])
    (tmp_path / "results.npz").write_text("[]")
    np.savez(tmp_path / "other.npz", weights=np.zeros(3))
    np.savez(tmp_path / "pickled.npz", **{**np.load(tmp_path / "complete.npz"), "scores": np.array([{}, {}])})
    for name in ("truncated.npz", "results.npz", "other.npz", "pickled.npz"):
        with pytest.raises(SkyablateError, match=f"{name} is not a run's detections file"):
            read_detections(tmp_path / name, SPLIT)
