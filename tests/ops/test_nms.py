import itertools
import time

import numpy as np
import pytest
import torch
from torchvision.ops import nms

from skyablate.ops.nms import non_max_suppression

NMS_OPTIONS = {"min_confidence": 0.001, "nms_iou": 0.6, "max_detections": 500}


def make_dense_candidates(seed, prior_count, extent):
    generator = torch.Generator().manual_seed(seed)
    corners = torch.rand(prior_count, 2, generator=generator) * extent
    scores = torch.randperm(prior_count * 5, generator=generator).view(prior_count, 5) / (prior_count * 5)
    return torch.cat([corners, corners + 20 + 5 * torch.rand(prior_count, 2, generator=generator)], dim=1), scores


def run_nms(boxes, scores):
    detections = non_max_suppression(boxes.numpy(), scores.numpy(), **NMS_OPTIONS)
    return list(zip(detections.scores.tolist(), detections.labels.tolist(), detections.boxes.tolist(), strict=True))


@pytest.mark.parametrize("extent", [10, 35, 600])
def test_nms_with_early_exit_matches_torchvision(extent):
    boxes, scores = make_dense_candidates(0, 2000, extent)
    expected = sorted(
        (scores[prior, label].item(), label, boxes[prior].tolist())
        for label in range(5)
        for prior in nms(boxes, scores[:, label], 0.6)
        if scores[prior, label] > 0.001
    )[::-1][:500]
    assert run_nms(boxes, scores) == expected


def test_nms_does_not_depend_on_elapsed_time(monkeypatch):
    images = [make_dense_candidates(seed, 2000, 200) for seed in range(2)]
    expected = [run_nms(*image) for image in images]
    timestamps = itertools.count(step=3600)
    with monkeypatch.context() as patch:
        for clock in ("time", "monotonic", "perf_counter"):
            patch.setattr(time, clock, lambda: next(timestamps))
        actual = [run_nms(*image) for image in images]
    assert [len(rows) for rows in actual] == [500] * 2
    assert actual == expected


def test_nms_several_classes_keeps_more_than_the_top_class():
    boxes, scores = np.array([[0.0, 0, 9, 9]]), np.array([[0.3, 0.6, 0.0]])
    assert non_max_suppression(boxes, scores, **NMS_OPTIONS).labels.tolist() == [1, 0]
    assert non_max_suppression(boxes, scores, **NMS_OPTIONS, several_classes=False).labels.tolist() == [1]


def test_nms_without_candidates_returns_no_detections():
    assert non_max_suppression(np.ones((7, 4)), np.zeros((7, 3)), **NMS_OPTIONS).boxes.shape == (0, 4)


def test_nms_box_voting_averages_overlapping_boxes_of_one_class():
    boxes = np.array([[0.0, 0, 10, 10], [2, 0, 12, 10], [8, 0, 18, 10], [0, 1, 10, 11], [40, 40, 40, 40]])
    scores = np.array([[0.8, 0], [0.4, 0], [0.3, 0], [0, 0.2], [0, 0.1]])
    detections = non_max_suppression(boxes, scores, **NMS_OPTIONS, voting_iou=0.5)
    # The second box is suppressed, and has 0.16 / (0.64 + 0.16) of the weight in the first box's mean.
    np.testing.assert_allclose(detections.boxes, [[0.4, 0, 10.4, 10], *boxes[2:]])
    assert detections.scores.tolist() == [0.8, 0.3, 0.2, 0.1]
