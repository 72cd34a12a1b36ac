import pytest

from scoring_cases import (
    CAR,
    generate_dense_rows,
    generate_dense_split,
    make_detections,
    make_record,
    make_split,
    match_sequentially,
)
from skyablate.metrics.box_table import BoxTable
from skyablate.metrics.matching import match_detections


def compute_matches(split, detections, thresholds):
    """Return, per threshold, {(image index, detection index): ground-truth index}, with indices within the image."""
    table = match_detections(BoxTable.from_ground_truth(split), BoxTable.from_detections(split, detections), thresholds)
    keys = [(image_index, index) for image_index, entry in enumerate(detections) for index in range(len(entry.labels))]
    gt_indices = [index for record in split.records for index in range(len(record.labels))]
    return [
        {keys[table.detection_indices[rank]]: gt_indices[matches[rank]] for rank in true_positives.nonzero()[0]}
        for matches, true_positives in zip(table.matches, table.true_positives, strict=True)
    ]


@pytest.mark.parametrize("seed", range(25))
def test_greedy_matching_equals_reference_loop(seed):
    thresholds = (0.1, 0.5, 0.8) if seed % 2 else (0.5, 1.0)
    expected = [
        {
            (index, row): gt_index
            for index, (ground_truth, _, detections) in enumerate(generate_dense_rows(seed))
            for row, gt_index in match_sequentially(ground_truth, detections, threshold).items()
        }
        for threshold in thresholds
    ]
    assert compute_matches(*generate_dense_split(seed), thresholds) == expected


def test_greedy_matching_breaks_iou_ties_by_later_ground_truth():
    split = make_split(make_record((8, 0, 20, 20, CAR), (12, 0, 20, 20, CAR)))
    assert compute_matches(split, [make_detections((10, 0, 20, 20, CAR, 0.9))], [0.5]) == [{(0, 0): 1}]


def test_greedy_matching_falls_back_to_second_best_iou():
    split = make_split(make_record((0, 0, 20, 20, CAR), (6, 0, 20, 20, CAR)))
    detections = make_detections((0, 0, 20, 20, CAR, 0.9), (1, 0, 20, 20, CAR, 0.8), (6, 0, 20, 20, CAR, 0.7))
    assert compute_matches(split, [detections], [0.5]) == [{(0, 0): 0, (0, 1): 1}]
