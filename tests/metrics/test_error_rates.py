import pytest

from scoring_cases import BUS, CAR, make_detections, make_record, make_split
from skyablate.metrics.box_table import BoxTable
from skyablate.metrics.error_analysis import compute_pr_curve
from skyablate.metrics.scoring import score

OBJECTS = [(0, 0, 10, 10, CAR), (20, 0, 10, 10, CAR), (40, 0, 10, 10, BUS), (60, 0, 10, 10, CAR)]
FALSE_POSITIVE = (0, 100, 10, 10, CAR)
SPLIT = make_split(make_record(*OBJECTS))
# True positives / detections at each descending threshold: 1/1, 2/2, 2/3, 2/4, 2/5, 3/6, 3/7.
DETECTIONS = make_detections(
    (*OBJECTS[0], 0.9),
    (*OBJECTS[2], 0.8),
    (*OBJECTS[0], 0.7),
    (*OBJECTS[3][:4], BUS, 0.6),
    (*FALSE_POSITIVE, 0.5),
    (*OBJECTS[1], 0.4),
    (*FALSE_POSITIVE, 0.3),
)


def compute_rates(detections, **options):
    scores = score(SPLIT, [detections], **options)["coco"]
    return [scores[key] for key in ("confidence", "precision", "recall", "f1", "false_detection_rate", "miss_rate")]


def test_error_rates_pool_classes_at_best_f1():
    assert compute_rates(DETECTIONS) == pytest.approx([0.8, 1, 1 / 2, 2 / 3, 0, 1 / 2])


@pytest.mark.parametrize("confidence", [0.4, 0.35])
def test_error_rates_include_scores_equal_to_confidence(confidence):
    assert compute_rates(DETECTIONS, confidence=confidence) == pytest.approx([confidence, 0.5, 0.75, 0.6, 0.5, 0.25])


def test_error_rates_do_not_split_equal_scores():
    tied = make_detections((*OBJECTS[0], 0.5), (*FALSE_POSITIVE, 0.5), (*FALSE_POSITIVE, 0.5), (*FALSE_POSITIVE, 0.5))
    assert compute_rates(tied) == pytest.approx([0.5, 0.25, 0.25, 0.25, 0.75, 0.75])
    assert score(SPLIT, [tied])["coco"]["miss_rate_at_common_false_rate"] == 1


@pytest.mark.parametrize(("false_rate", "miss_rate"), [(0, 0.5), (0.49, 0.5), (0.5, 0.25)])
def test_miss_rate_at_common_false_rate_is_minimum_within_limit(false_rate, miss_rate):
    scores = score(SPLIT, [DETECTIONS], common_false_rate=false_rate)["coco"]
    assert scores["miss_rate_at_common_false_rate"] == miss_rate


def test_error_rates_are_worst_without_detections():
    assert compute_rates(make_detections()) == [None, 0, 0, 0, 1, 1]
    assert compute_rates(DETECTIONS, confidence=0.95) == [0.95, 0, 0, 0, 1, 1]


def test_pr_curve_contains_only_operating_points():
    def compute_curve(detections, **options):
        return compute_pr_curve(
            BoxTable.from_ground_truth(SPLIT), BoxTable.from_detections(SPLIT, [detections]), **options
        )

    assert compute_curve(DETECTIONS) == {
        "confidence": [0.9, 0.8, 0.4],
        "precision": [1, 1, 0.5],
        "recall": [0.25, 0.5, 0.75],
    }
    assert compute_curve(DETECTIONS, max_points=2)["recall"] == [0.25, 0.75]
    assert compute_curve(make_detections())["recall"] == []
