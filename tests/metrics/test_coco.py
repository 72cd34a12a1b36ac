import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from scoring_cases import BUS, CAR, generate_dense_split, make_detections, make_record, make_split
from skyablate.errors import SkyablateError
from skyablate.metrics.coco import to_coco_json
from skyablate.metrics.scoring import score

parametrize_engines = pytest.mark.parametrize("engine", ["fast", "pycocotools"])
SUMMARY_KEYS = ("map50_95", "map50", "map75", "map_small", "map_medium", "map_large")


@pytest.mark.parametrize("seed", range(8))
def test_score_matches_pycocotools_on_exported_json(seed, tmp_path):
    split, detections = generate_dense_split(seed)
    for name, document in zip(("ground_truth", "results"), to_coco_json(split, detections), strict=True):
        (tmp_path / name).write_text(json.dumps(document))
    ground_truth = COCO(str(tmp_path / "ground_truth"))
    reference = COCOeval(ground_truth, ground_truth.loadRes(str(tmp_path / "results")), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()

    scores = score(split, detections)["coco"]

    expected = [None if value == -1 else value for value in reference.stats[:6]]
    assert [scores[key] for key in SUMMARY_KEYS] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_score_engines_agree_with_max_detections_and_print_nothing(seed, capfd):
    case = generate_dense_split(seed)
    fast, reference = (score(*case, max_detections=9, engine=engine)["coco"] for engine in ("fast", "pycocotools"))
    for key, value in reference.items():
        assert fast[key] == pytest.approx(value, abs=1e-12), key
    assert capfd.readouterr() == ("", "")


def test_to_coco_json_preserves_xywh_values():
    split = make_split(make_record((100.1, 20, 12.5, 32, BUS)))
    ground_truth, results = to_coco_json(split, [make_detections((3, 4, 5, 6, CAR, 0.5))])
    assert ground_truth["annotations"] == [
        {"id": 1, "image_id": 1, "category_id": 2, "bbox": [100.1, 20, 12.5, 32], "area": 400, "iscrowd": 0}
    ]
    names = {"file_name": "image.jpg", "category_name": "car"}
    assert results == [{"image_id": 1, "category_id": 1, "bbox": [3, 4, 5, 6], "score": 0.5, **names}]


@pytest.mark.parametrize(("count", "max_detections", "expected"), [(300, 500, 1), (300, 100, 34 / 101), (450, 500, 1)])
def test_score_truncates_dense_images_only_at_max_detections(count, max_detections, expected):
    cars = [(index % 30 * 20, index // 30 * 20, 10, 10, CAR) for index in range(count)]
    scores = score(
        make_split(make_record(*cars)), [make_detections(*[(*car, 0.9) for car in cars])], max_detections=max_detections
    )
    assert scores["coco"]["map50_95"] == pytest.approx(expected)
    assert scores["coco"]["max_detections"] == max_detections
    assert scores["visdrone"]["map50_95"] == pytest.approx(1)


def test_score_keeps_top_scores_across_classes():
    car, bus = (0, 0, 10, 10, CAR), (50, 0, 10, 10, BUS)
    scores = score(make_split(make_record(car, bus)), [make_detections((*car, 0.2), (*bus, 0.9))], max_detections=1)[
        "coco"
    ]
    assert scores["ap50_per_class"] == pytest.approx([0, 1, None])
    assert scores["recall"] == 0.5


@parametrize_engines
def test_score_uses_original_pixel_sizes_and_none_for_absent_groups(engine):
    car = (700, 500, 40, 40, CAR)
    split = make_split(make_record(car, size=(1920, 1080), name="0000001_02999_d_0000005"))
    scores = score(split, [make_detections((*car, 0.9))], engine=engine)["coco"]
    assert [scores[key] for key in SUMMARY_KEYS] == pytest.approx([1, 1, 1, None, 1, None])
    assert scores["ap50_95_per_class"] == pytest.approx([1, None, None])


@parametrize_engines
def test_score_is_zero_without_detections(engine):
    scores = score(make_split(make_record((0, 0, 10, 10, CAR))), [make_detections()], engine=engine)
    assert [scores["coco"][key] for key in SUMMARY_KEYS] == [0, 0, 0, 0, None, None]
    assert set(scores["visdrone"].values()) == {0}


@parametrize_engines
@pytest.mark.parametrize("detections", [make_detections(), make_detections((0, 0, 10, 10, CAR, 0.9))])
def test_score_is_none_without_ground_truth(engine, detections):
    scores = score(make_split(make_record()), [detections], engine=engine)
    assert {scores["coco"][key] for key in (*SUMMARY_KEYS, "recall", "f1", "miss_rate")} == {None}
    assert set(scores["visdrone"].values()) == {None}


def test_score_returns_builtin_types():
    for protocol in score(*generate_dense_split(0)).values():
        for value in protocol.values():
            assert set(map(type, value if isinstance(value, list) else [value])) <= {float, int, type(None)}


@pytest.mark.parametrize(
    ("detections", "options", "message"),
    [
        ([], {}, "detections for 0 images"),
        ([make_detections((0, 0, np.nan, 5, CAR, 0.5))], {}, "street.jpg has a box that is not finite"),
        ([make_detections((0, 0, 5, 5, CAR, np.nan))], {}, "score that is not finite"),
        ([make_detections((9, 0, -5, 5, CAR, 0.5))], {}, "negative width"),
        ([make_detections((0, 0, 5, 5, 3, 0.5))], {}, "label outside"),
        ([make_detections()], {"engine": "pycocotool"}, "Did you mean 'pycocotools'"),
        ([make_detections()], {"max_detections": 0}, "at least 1"),
        ([make_detections()], {"confidence": 25}, "confidence must be from 0 to 1"),
    ],
)
def test_score_rejects_invalid_input(detections, options, message):
    with pytest.raises(SkyablateError, match=message):
        score(make_split(make_record((0, 0, 5, 5, CAR), name="street")), detections, **options)
