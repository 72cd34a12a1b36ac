import math

import numpy as np
import pytest

from scoring_cases import (
    BUS,
    CAR,
    generate_dense_rows,
    generate_dense_split,
    make_detections,
    make_record,
    make_split,
    match_sequentially,
)
from skyablate.metrics.scoring import score

CAR_BOX = (500, 500, 20, 20, CAR)


def score_with_extra_detection(box, regions):
    split = make_split(make_record(CAR_BOX, ignored=regions))
    return score(split, [make_detections((*box, CAR, 0.9), (*CAR_BOX, 0.5))])


@pytest.mark.parametrize(
    ("box", "regions", "official_ap"),
    [
        pytest.param((120, 120, 20, 20), [(100, 100, 100, 100)], 1, id="inside"),
        pytest.param((190, 120, 20, 20), [(100, 100, 100, 100)], 1, id="half inside"),
        pytest.param((192, 120, 20, 20), [(100, 100, 100, 100)], 0.5, id="40% inside"),
        pytest.param((170, 120, 100, 20), [(100, 100, 100, 100), (241, 100, 99, 99)], 1, id="30% in each"),
        pytest.param((170, 120, 100, 20), [(100, 100, 100, 100)] * 2, 0.5, id="the same 30% twice"),
    ],
)
def test_ignored_regions_apply_only_to_visdrone_protocol(box, regions, official_ap):
    scores = score_with_extra_detection(box, regions)
    assert scores["visdrone"]["map50_95"] == pytest.approx(official_ap)
    assert scores["coco"]["map50_95"] == pytest.approx(0.5)


def test_visdrone_rounds_half_pixel_width_up_after_xyxy_round_trip():
    left, width = 121.7, 12.5
    assert (left + width) - left < width
    # Six columns lie in the region: half of 12, but less than half of 13.
    scores = score_with_extra_detection((left, 120, width, 20), [(100, 100, 28, 100)])
    assert scores["visdrone"]["map50"] == pytest.approx(0.5)


def test_visdrone_weights_class_by_image_count():
    split = make_split(make_record(CAR_BOX, (0, 0, 50, 50, BUS)), make_record(CAR_BOX), make_record(CAR_BOX))
    scores = score(split, [make_detections((*CAR_BOX, 0.9))] * 3)["visdrone"]
    assert scores["map50_95"] == pytest.approx(0.75)
    assert scores["class_mean_map50_95"] == pytest.approx(0.5)


def test_visdrone_limits_apply_in_row_order_after_ignored_regions():
    split = make_split(make_record(CAR_BOX, ignored=[(100, 100, 100, 100)]))
    ignored, false_positive, true_positive = (120, 120, 9, 9, CAR, 0.1), (0, 0, 9, 9, BUS, 0.2), (*CAR_BOX, 0.9)
    assert score(split, [make_detections(ignored, true_positive, false_positive)])["visdrone"]["ar1"] == 1
    assert score(split, [make_detections(false_positive, true_positive)])["visdrone"]["ar1"] == 0
    assert score(split, [make_detections(*[false_positive] * 500, true_positive)])["visdrone"]["map50"] == 0


def test_visdrone_metrics_are_absent_for_other_datasets():
    assert list(score(make_split(make_record(CAR_BOX), is_visdrone=False), [make_detections()])) == ["coco"]


def drop_ignored_rows(rows, regions, width=120, height=90):
    """Filter `rows` with a pixel mask of `regions`. Pixel indices start at 1, as in the protocol."""
    mask = np.zeros((height + 1, width + 1))
    for region in regions:
        x, y, w, h = (max(1, int(value)) for value in region)
        mask[y : min(height, y + h) + 1, x : min(width, x + w) + 1] = 1
    kept = []
    for row in rows:
        x, y, w, h = (max(1, math.floor(value + 0.5)) for value in row[:4])
        x, y = min(x, width), min(y, height)
        if mask[y + 1 : min(height, y + h) + 1, x + 1 : min(width, x + w) + 1].sum() / (w * h) < 0.5:
            kept.append(row)
    return kept


def compute_ap_and_recall(images, label, threshold, limit):
    outcomes = []
    for ground_truth, detections in images:
        matches = match_sequentially(ground_truth, detections[:limit], threshold)
        outcomes += [(row[5], index in matches) for index, row in enumerate(detections[:limit]) if row[4] == label]
    tp_counts = np.cumsum([is_match for _, is_match in sorted(outcomes, key=lambda outcome: -outcome[0])])
    recall = [0, *(tp_counts / sum(gt[4] == label for ground_truth, _ in images for gt in ground_truth))]
    precision = tp_counts / np.arange(1, len(tp_counts) + 1)
    return sum((recall[i + 1] - recall[i]) * max(precision[i:]) for i in range(len(tp_counts))), recall[-1]


@pytest.mark.parametrize("seed", range(8))
def test_visdrone_metrics_match_pixel_mask_reference(seed):
    images = [
        (drop_ignored_rows(ground_truth, regions), drop_ignored_rows(detections, regions))
        for ground_truth, regions, detections in generate_dense_rows(seed)
    ]
    image_labels = [label for ground_truth, _ in images for label in {gt[4] for gt in ground_truth}]
    thresholds = [0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95]
    expected = {}
    for limit in (1, 10, 500):
        by_class = {
            label: [compute_ap_and_recall(images, label, iou, limit) for iou in thresholds]
            for label in set(image_labels)
        }
        ap, recall = np.mean([by_class[label] for label in image_labels], axis=0).T
        expected |= {f"ar{limit}": recall.mean(), "map50_95": ap.mean(), "map50": ap[0], "map75": ap[5]}

    scores = score(*generate_dense_split(seed))["visdrone"]

    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-12)
