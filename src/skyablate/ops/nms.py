"""Non-maximum suppression without torch, so that exported models need none. It is limited by counts, never by time."""

import cv2
import numpy as np
from numpy.typing import NDArray

from skyablate.ops.boxes import compute_iou
from skyablate.records import Detections, Labels

MAX_CANDIDATES = 30_000
MAX_VOTERS = 4_000

FloatArray = NDArray[np.floating]


def non_max_suppression(
    boxes: FloatArray,
    scores: FloatArray,
    *,
    min_confidence: float,
    nms_iou: float,
    max_detections: int,
    several_classes: bool = True,
    voting_iou: float | None = None,
    nms: bool = True,
) -> Detections:
    """Apply per-class NMS to one image's `boxes` (priors, 4) and `scores` (priors, classes). Sort by descending score.

    With `several_classes`, a box is a candidate in each class that scores above `min_confidence`, not only its top one.
    Without `nms`, nothing is suppressed or merged, and the top `max_detections` candidates are returned.
    """
    num_classes = scores.shape[1]
    candidates = np.flatnonzero(scores > min_confidence)
    if not several_classes:
        priors = np.unique(candidates // num_classes)
        candidates = priors * num_classes + scores[priors].argmax(axis=1)
    scores = scores.ravel()[candidates]
    candidate_count = min(len(scores), MAX_CANDIDATES)

    def gather_detections(indices: Labels) -> Detections:
        priors, labels = np.divmod(candidates[indices], num_classes)
        return Detections(boxes[priors].astype(float), scores[indices].astype(float), labels)

    if not nms:
        return gather_detections(_select_top_k(scores, min(max_detections, len(scores))))
    # Only a higher score can suppress a box, so the top few thousand usually determine the result.
    # That matters early in training, when nearly every prior exceeds `min_confidence` and NMS is quadratic.
    top_k = 2 * max_detections
    while True:
        top_indices = _select_top_k(scores, min(top_k, candidate_count))
        priors, labels = np.divmod(candidates[top_indices], num_classes)
        keep = top_indices[batched_nms(boxes[priors], labels, nms_iou)[:max_detections]]
        if len(keep) == max_detections or top_k >= candidate_count:
            break
        top_k *= 3

    if voting_iou is None:
        return gather_detections(keep)
    voters = np.union1d(keep, _select_top_k(scores, min(MAX_VOTERS, candidate_count)))
    return _apply_box_voting(gather_detections(keep), gather_detections(voters), voting_iou)


def batched_nms(boxes: FloatArray, labels: Labels, nms_iou: float) -> Labels:
    """Return the indices of the `boxes` (n, 4), given by descending score, that per-class NMS at `nms_iou` keeps."""
    xywh = boxes.astype(float)
    xywh[:, 2:] -= xywh[:, :2]
    is_kept = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        indices = np.flatnonzero(labels == label)
        ranks = np.arange(len(indices), 0, -1, dtype=np.float32)
        is_kept[indices[cv2.dnn.NMSBoxes(xywh[indices], ranks, 0, nms_iou)]] = True  # type: ignore[arg-type]
    return np.flatnonzero(is_kept)


def _apply_box_voting(detections: Detections, voters: Detections, voting_iou: float) -> Detections:
    """Replace each box by the mean of the `voters` of its class with IoU >= `voting_iou`, weighted by squared score.

    This is box voting (Gidaris and Komodakis, 2015, eq. 1).
    """
    boxes = detections.boxes.copy()
    for label in np.unique(detections.labels):
        mask, voter_mask = detections.labels == label, voters.labels == label
        voter_boxes = voters.boxes[voter_mask]
        weights = (compute_iou(boxes[mask, None], voter_boxes) >= voting_iou) * voters.scores[voter_mask] ** 2
        totals = weights.sum(axis=1, keepdims=True)
        # A box with zero area has IoU 0 even with itself.
        boxes[mask] = np.divide(np.einsum("ij,jk", weights, voter_boxes), totals, boxes[mask], where=totals > 0)
    return Detections(boxes, detections.scores, detections.labels)


def _select_top_k(scores: FloatArray, k: int) -> Labels:
    """Return the indices of the `k` highest `scores` in descending order. Ties keep their input order."""
    if k == 0:
        return np.empty(0, np.int64)
    indices = np.flatnonzero(scores >= np.partition(scores, -k)[-k])
    return indices[np.argsort(-scores[indices], kind="stable")[:k]]
