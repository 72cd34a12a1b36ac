"""Greedy matching of detections to ground truth, for a whole split at once.

Within an image and a class, in descending score order, a detection matches the unmatched ground-truth box with the
highest IoU at or above the threshold. Score ties go to the earlier detection, and IoU ties to the later ground-truth
box. COCO and VisDrone agree on these rules. As in COCO, an unmatched detection is ignored (neither a true nor a false
positive) if the fraction of its area inside a crowd region of its class reaches the threshold.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skyablate.metrics.box_table import BoxTable, Floats, Indices, Mask
from skyablate.ops.boxes import compute_area, compute_intersection, compute_iou
from skyablate.records import Labels

UNMATCHED = -1


@dataclass(frozen=True)
class MatchTable:
    """Every detection of a split and its matched ground-truth box, in descending score order."""

    detection_indices: Indices  # (n,), into the `BoxTable` of detections
    image_indices: Indices  # (n,), into the split's records
    labels: Labels  # (n,)
    scores: Floats  # (n,), descending
    matches: Indices  # (thresholds, n), indices into `ground_truth`, or UNMATCHED
    true_positives: Mask  # (thresholds, n)
    ignored: Mask  # (thresholds, n)
    thresholds: tuple[float, ...]
    ground_truth: BoxTable


def match_detections(ground_truth: BoxTable, detections: BoxTable, thresholds: Sequence[float]) -> MatchTable:
    """Match `detections` to `ground_truth` at each IoU in `thresholds`, all of which must be above 0."""
    order = np.argsort(-detections.scores, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))

    detection_indices, gt_indices, ious = find_overlapping_pairs(ground_truth, detections, min(thresholds))
    priority = np.lexsort((-gt_indices, -ious, ranks[detection_indices]))
    pair_ranks, gt_indices, ious = ranks[detection_indices][priority], gt_indices[priority], ious[priority]

    matches = np.full((len(thresholds), len(detections)), UNMATCHED)
    for row, threshold in zip(matches, thresholds, strict=True):
        is_candidate = ious >= threshold
        _assign_greedily(pair_ranks[is_candidate], gt_indices[is_candidate], row, len(ground_truth))
    is_in_crowd = compute_crowd_coverage(ground_truth, detections)[order] >= np.array(thresholds)[:, None]
    return MatchTable(
        detection_indices=order,
        image_indices=detections.image_indices[order],
        labels=detections.labels[order],
        scores=detections.scores[order],
        matches=matches,
        true_positives=matches != UNMATCHED,
        ignored=(matches == UNMATCHED) & is_in_crowd,
        thresholds=tuple(thresholds),
        ground_truth=ground_truth,
    )


def _assign_greedily(ranks: Indices, gt_indices: Indices, matches: Indices, gt_count: int) -> None:
    """Fill `matches` in place from (detection rank, ground-truth index) pairs in priority order.

    The sequential rule always selects a pair that is the first remaining one for both its detection and its
    ground-truth box. Each iteration selects all such pairs, so a split needs only a few iterations.
    """
    is_gt_matched = np.zeros(gt_count, dtype=bool)
    while len(ranks):
        best_ranks = np.full(gt_count, len(matches))
        np.minimum.at(best_ranks, gt_indices, ranks)
        selected = (np.diff(ranks, prepend=-1) != 0) & (best_ranks[gt_indices] == ranks)
        matches[ranks[selected]] = gt_indices[selected]
        is_gt_matched[gt_indices[selected]] = True
        remaining = (matches[ranks] == UNMATCHED) & ~is_gt_matched[gt_indices]
        ranks, gt_indices = ranks[remaining], gt_indices[remaining]


def compute_crowd_coverage(ground_truth: BoxTable, detections: BoxTable) -> Floats:
    """Return (detections,): the largest fraction of each box inside one crowd region of its image and class."""
    coverage, crowds = np.zeros(len(detections)), ground_truth.crowds
    if crowds is None:
        return coverage
    crowd_keys, keys = _compute_group_keys(crowds, detections)
    indices, crowd_indices = _join_on_key_range(crowd_keys, keys, keys + 1)
    boxes = detections.xywh[indices]
    overlap = compute_intersection(boxes, crowds.xywh[crowd_indices], "xywh")
    np.maximum.at(coverage, indices, np.divide(overlap, compute_area(boxes, "xywh"), out=overlap, where=overlap > 0))
    return coverage


def find_overlapping_pairs(
    ground_truth: BoxTable, detections: BoxTable, min_iou: float
) -> tuple[Indices, Indices, Floats]:
    """Return the detection index, ground-truth index and IoU of each pair of one image and class with IoU >= `min_iou`.

    Such a ground-truth box is at most `width / min_iou` wide, which bounds its left edge. Each detection is therefore
    compared with only a short range of the ground truth, sorted by that edge.
    """
    gt_keys, keys = _compute_group_keys(ground_truth, detections)
    left, width = detections.xywh[:, 0], detections.xywh[:, 2]
    # Complex numbers sort by real, then imaginary part, which gives searchsorted an exact two-column key.
    indices, gt_indices = _join_on_key_range(
        gt_keys + 1j * ground_truth.xywh[:, 0], keys + 1j * (left - width / min_iou), keys + 1j * (left + width)
    )
    ious = compute_iou(detections.xywh[indices], ground_truth.xywh[gt_indices], "xywh")
    mask = ious >= min_iou
    return indices[mask], gt_indices[mask], ious[mask]


def _compute_group_keys(*tables: BoxTable) -> list[Indices]:
    """Encode the (image, label) of every box as one integer, consistently across `tables`."""
    num_classes = max(table.labels.max(initial=0) for table in tables) + 1
    return [table.image_indices * num_classes + table.labels for table in tables]


def _join_on_key_range(keys: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> tuple[Indices, Indices]:
    """Return all index pairs (i, j) with `lower[i] <= keys[j] < upper[i]`."""
    order = np.argsort(keys)
    starts = np.searchsorted(keys[order], lower)
    counts = np.searchsorted(keys[order], upper) - starts
    range_indices = np.repeat(np.arange(len(counts)), counts)
    return range_indices, order[np.arange(len(range_indices)) + (starts - (np.cumsum(counts) - counts))[range_indices]]
