"""Detect another tool's detections whose class ids follow a different order than the dataset's."""

from collections.abc import Sequence

import numpy as np

from skyablate.ops.boxes import compute_iou
from skyablate.records import Detections, Split

MIN_MATCH_COUNT = 20  # below this, a permutation can agree better by chance
MIN_AGREEMENT_RATIO = 2  # above what the confusion of two similar classes reaches


def find_permuted_classes(split: Split, detections: Sequence[Detections]) -> dict[str, str]:
    """Return the labeled class of each detected class, if permuting those classes fits the labels far better.

    Each labeled object counts once, with the class of its most confident detection at IoU 0.5.
    """
    from scipy.optimize import linear_sum_assignment

    class_count = len(split.classes)
    confusion = np.zeros((class_count, class_count), np.int64)
    for record, image in zip(split.records, detections, strict=True):
        if len(image.scores) and len(record.labels):
            scores = (compute_iou(record.boxes[:, None], image.boxes[None]) >= 0.5) * image.scores
            detected_labels = image.labels[scores.argmax(axis=1)]
            is_matched = scores.any(axis=1) & (detected_labels < class_count)
            np.add.at(confusion, (detected_labels[is_matched], record.labels[is_matched]), 1)
    pairs = [pair for pair in zip(*linear_sum_assignment(-confusion), strict=True) if pair[0] != pair[1]]
    permuted_count = sum(confusion[pair] for pair in pairs)
    if permuted_count < max(MIN_MATCH_COUNT, MIN_AGREEMENT_RATIO * sum(confusion[label, label] for label, _ in pairs)):
        return {}
    return {split.classes[pair[0]]: split.classes[pair[1]] for pair in pairs if confusion[pair]}
