"""Error rates, error types and the confusion matrix, at IoU 0.5 with all classes pooled.

The false-detection rate is E = 1 - precision and the miss rate is M = 1 - recall. The LSA_YOLO paper divides E by the
number of negatives, which is undefined in detection, so this definition is our interpretation.

Error types follow TIDE (Bolya et al. 2020). A false positive has the first type that applies:

    duplicate    IoU >= 0.5 with a ground-truth box of its class, which a higher-scoring detection matched
    class        IoU >= 0.5 with a ground-truth box of another class
    location     IoU >= 0.1 with any ground-truth box
    background   otherwise

TIDE tests location first, and has a sixth type for a box with both errors, which is location here. In dense scenes
nearly every box overlaps a neighbor of its class, so TIDE's order would hide the other types.
"""

from dataclasses import dataclass, replace

import numpy as np

from skyablate.metrics.box_table import BoxTable, Floats, Indices, Mask
from skyablate.metrics.matching import UNMATCHED, compute_crowd_coverage, find_overlapping_pairs, match_detections

IOU_THRESHOLD = 0.5
BACKGROUND_IOU = 0.1


def compute_error_rates(
    ground_truth: BoxTable, detections: BoxTable, confidence: float | None = None, common_false_rate: float = 0.5
) -> dict[str, float | None]:
    """Compute the rates for detections with score >= `confidence`, which defaults to the threshold of the best F1.

    Precision is 0 if no detection is kept, so that a detector with no output never ranks first.
    """
    thresholds, counts, tp_counts = _compute_operating_points(ground_truth, detections)
    gt_count = len(ground_truth)
    if confidence is None and len(thresholds) and gt_count:
        confidence = float(thresholds[np.argmax(tp_counts / (counts + gt_count))])
    mask = thresholds >= (-np.inf if confidence is None else confidence)
    detection_count, tp_count = int(counts[mask].max(initial=0)), int(tp_counts[mask].max(initial=0))
    tp_count_at_common_rate = int(tp_counts[(counts - tp_counts) / counts <= common_false_rate].max(initial=0))

    precision = tp_count / max(detection_count, 1)
    return {
        "precision": precision,
        "recall": tp_count / gt_count if gt_count else None,
        "f1": 2 * tp_count / (detection_count + gt_count) if gt_count else None,
        "confidence": None if confidence is None else float(confidence),
        "false_detection_rate": 1 - precision,
        "miss_rate": 1 - tp_count / gt_count if gt_count else None,
        "miss_rate_at_common_false_rate": 1 - tp_count_at_common_rate / gt_count if gt_count else None,
        "common_false_rate": float(common_false_rate),
    }


def compute_pr_curve(ground_truth: BoxTable, detections: BoxTable, max_points: int = 101) -> dict[str, list[float]]:
    """Sample at most `max_points` operating points, evenly spaced in recall. The lists are empty if an input is."""
    thresholds, counts, tp_counts = _compute_operating_points(ground_truth, detections)
    if not len(ground_truth) or not len(thresholds):
        return {"confidence": [], "precision": [], "recall": []}
    indices = np.unique(np.searchsorted(tp_counts, np.linspace(0, tp_counts[-1], max_points)))
    return {
        "confidence": thresholds[indices].tolist(),
        "precision": (tp_counts[indices] / counts[indices]).tolist(),
        "recall": (tp_counts[indices] / len(ground_truth)).tolist(),
    }


def _compute_operating_points(ground_truth: BoxTable, detections: BoxTable) -> tuple[Floats, Indices, Indices]:
    """Return the distinct scores, descending, with the counts of detections and true positives at or above each."""
    table = match_detections(ground_truth, detections, [IOU_THRESHOLD])
    scores, true_positives = table.scores[~table.ignored[0]], table.true_positives[0, ~table.ignored[0]]
    last_indices = np.flatnonzero(np.diff(scores, append=-np.inf))  # no threshold can separate equal scores
    return scores[last_indices], last_indices + 1, np.cumsum(true_positives)[last_indices]


@dataclass(frozen=True)
class ErrorCounts:
    """Counts by error type. They are floats, so that they can hold a mean over runs."""

    true_positives: float
    # False positives.
    wrong_class: float
    location: float
    duplicate: float
    background: float
    # False negatives. As in TIDE, the target of a class or location error is not also counted as `missed`.
    misclassified: float
    mislocated: float
    missed: float


@dataclass(frozen=True)
class MatchPartition:
    """The detections at or above one confidence, as true and false positives. Ignored detections are in neither."""

    ground_truth: BoxTable
    is_detected: Mask  # (ground truth,)
    true_positives: BoxTable
    false_positives: BoxTable

    @property
    def false_negatives(self) -> BoxTable:
        return self.ground_truth.select_rows(~self.is_detected)

    def replace_labels(self, new_labels: Indices) -> "MatchPartition":
        """Return the same matches with each label replaced by its entry in `new_labels` (classes,)."""
        tables = self.ground_truth, self.true_positives, self.false_positives
        ground_truth, *detections = (replace(table, labels=new_labels[table.labels]) for table in tables)
        return MatchPartition(ground_truth, self.is_detected, *detections)


def partition_detections(ground_truth: BoxTable, detections: BoxTable, confidence: float) -> MatchPartition:
    kept = detections.select_rows(detections.scores >= confidence)
    matches = find_matches(ground_truth, kept)
    is_detected = np.isin(np.arange(len(ground_truth)), matches)
    is_false = (matches == UNMATCHED) & (compute_crowd_coverage(ground_truth, kept) < IOU_THRESHOLD)
    return MatchPartition(ground_truth, is_detected, kept.select_rows(matches != UNMATCHED), kept.select_rows(is_false))


def find_matches(ground_truth: BoxTable, detections: BoxTable) -> Indices:
    """Return (detections,): the index of the ground-truth box matched at IoU 0.5, or UNMATCHED."""
    table = match_detections(ground_truth, detections, [IOU_THRESHOLD])
    return table.matches[0][np.argsort(table.detection_indices)]


def count_errors(partition: MatchPartition) -> ErrorCounts:
    gt, false_positives = partition.ground_truth, partition.false_positives
    indices, gt_indices, ious = find_overlapping_pairs(_drop_labels(gt), _drop_labels(false_positives), BACKGROUND_IOU)
    duplicate, wrong_class, location = range(3)
    is_same_class = false_positives.labels[indices] == gt.labels[gt_indices]
    error_types = np.where(ious < IOU_THRESHOLD, location, np.where(is_same_class, duplicate, wrong_class))

    # Each false positive has one target: the ground-truth box of its first error type, then of the highest IoU.
    order = np.lexsort((-ious, error_types, indices))
    first_pairs = order[np.diff(indices[order], prepend=-1) != 0]
    error_types, targets = error_types[first_pairs], gt_indices[first_pairs]

    false_negatives = np.flatnonzero(~partition.is_detected)
    misclassified = np.isin(false_negatives, targets[error_types == wrong_class])
    mislocated = np.isin(false_negatives, targets[error_types == location]) & ~misclassified
    return ErrorCounts(
        true_positives=len(partition.true_positives),
        wrong_class=int((error_types == wrong_class).sum()),
        location=int((error_types == location).sum()),
        duplicate=int((error_types == duplicate).sum()),
        background=len(false_positives) - len(error_types),
        misclassified=int(misclassified.sum()),
        mislocated=int(mislocated.sum()),
        missed=int((~misclassified & ~mislocated).sum()),
    )


def compute_confusion_matrix(partition: MatchPartition, num_classes: int) -> Indices:
    """Return counts of shape (num_classes + 1, num_classes + 1), indexed [ground truth, detection], background last.

    The diagonal holds the true positives. False positives are then matched to false negatives regardless of class,
    so every ground-truth box and every detection is counted exactly once.
    """
    false_negatives, false_positives = partition.false_negatives, partition.false_positives
    matches = find_matches(_drop_labels(false_negatives), _drop_labels(false_positives))
    counts = np.zeros((num_classes + 1, num_classes + 1), dtype=np.int64)
    np.add.at(counts, (partition.true_positives.labels, partition.true_positives.labels), 1)
    # UNMATCHED is -1, which indexes the appended background label.
    np.add.at(counts, (np.append(false_negatives.labels, num_classes)[matches], false_positives.labels), 1)
    np.add.at(counts[:, -1], np.delete(false_negatives.labels, matches[matches != UNMATCHED]), 1)
    return counts


def _drop_labels(table: BoxTable) -> BoxTable:
    return replace(table, labels=np.zeros_like(table.labels))
