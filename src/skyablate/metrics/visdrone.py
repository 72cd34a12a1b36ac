"""The official VisDrone-DET protocol. `docs/metrics.md` states its rules, and how they differ from COCO's."""

import numpy as np

from skyablate.metrics.box_table import BoxTable, Floats, Indices, Mask, to_xywh
from skyablate.metrics.matching import MatchTable, match_detections
from skyablate.records import Record, Split

IOU_THRESHOLDS = tuple(percent / 100 for percent in range(50, 100, 5))
DETECTION_LIMITS = (1, 10, 100, 500)


def compute_visdrone_metrics(split: Split, ground_truth: BoxTable, detections: BoxTable) -> dict[str, float | None]:
    """Compute the official means, which weight a class by the number of images containing it, and two class means.

    `detections` is untruncated and in file order. Every metric is None if all ground truth is in ignored regions.
    """
    ground_truth, detections = _drop_ignored_boxes(split, ground_truth), _drop_ignored_boxes(split, detections)
    num_classes = len(split.classes)
    counts = np.zeros((len(split.records), num_classes), dtype=np.int64)
    np.add.at(counts, (ground_truth.image_indices, ground_truth.labels), 1)
    gt_counts, image_counts = counts.sum(axis=0).clip(min=1), (counts > 0).sum(axis=0)

    average_recalls = {}
    for limit in DETECTION_LIMITS:
        table = match_detections(ground_truth, detections.select_first_per_image(limit), IOU_THRESHOLDS)
        tp_counts = np.array([np.bincount(table.labels[mask], minlength=num_classes) for mask in table.true_positives])
        average_recalls[f"ar{limit}"] = _average_classes((tp_counts / gt_counts).mean(axis=0), image_counts)
    ap = _sum_precisions(table, num_classes) / gt_counts  # at the last and largest limit
    return {
        "map50_95": _average_classes(ap.mean(axis=0), image_counts),
        "map50": _average_classes(ap[IOU_THRESHOLDS.index(0.5)], image_counts),
        "map75": _average_classes(ap[IOU_THRESHOLDS.index(0.75)], image_counts),
        **average_recalls,
        "class_mean_map50_95": _average_classes(ap.mean(axis=0), image_counts > 0),
        "class_mean_map50": _average_classes(ap[IOU_THRESHOLDS.index(0.5)], image_counts > 0),
    }


def _drop_ignored_boxes(split: Split, table: BoxTable) -> BoxTable:
    ignored = np.zeros(len(table), dtype=bool)
    bounds = np.searchsorted(table.image_indices, np.arange(len(split.records) + 1))
    for record, start, stop in zip(split.records, bounds[:-1], bounds[1:], strict=True):
        if len(record.ignored_regions):
            ignored[start:stop] = _is_half_covered(table.xywh[start:stop], record)
    return table.select_rows(~ignored)


def _is_half_covered(xywh: Floats, record: Record) -> Mask:
    """Return (n,): whether the union of `record.ignored_regions` covers at least half of each box.

    The protocol rasterizes the regions into a pixel mask. Splitting the image along their edges gives a small grid
    whose cells are entirely inside or outside that mask, and thus the same pixel counts without rasterizing.
    """
    regions, boxes = _round_to_pixels(to_xywh(record.ignored_regions)), _round_to_pixels(xywh)
    spans, overlaps = [], []
    for axis, size in enumerate(record.image.size):
        # A region starts one pixel before its corner; a box starts at its corner.
        starts = (regions[:, axis] - 1).clip(max=size)
        stops = (regions[:, axis] + regions[:, axis + 2]).clip(max=size)
        edges = np.unique([starts, stops])
        spans.append((starts[:, None] <= edges[:-1]) & (edges[1:] <= stops[:, None]))  # (regions, cells)
        low, high = boxes[:, axis, None], boxes[:, axis, None] + boxes[:, axis + 2, None]
        overlaps.append(np.diff(edges.clip(low, high)))  # (boxes, cells)
    cell_mask = spans[0].T @ spans[1]  # (columns, rows)
    covered_area = (overlaps[0] @ cell_mask * overlaps[1]).sum(axis=1)
    return 2 * covered_area >= boxes[:, 2] * boxes[:, 3]


def _round_to_pixels(xywh: Floats) -> Floats:
    """Round half up (`np.round` rounds half to even), with a minimum of 1."""
    return np.floor(xywh + 0.5).clip(min=1)


def _sum_precisions(table: MatchTable, num_classes: int) -> Floats:
    """Return (thresholds, num_classes): the area under the precision envelope, times the ground-truth count."""
    sums = np.zeros((len(table.thresholds), num_classes))
    for label in range(num_classes):
        for row, true_positives in enumerate(table.true_positives[:, table.labels == label]):
            ranks = np.flatnonzero(true_positives) + 1
            precision = np.arange(1, len(ranks) + 1) / ranks  # precision increases only at a true positive
            sums[row, label] = np.maximum.accumulate(precision[::-1]).sum()
    return sums


def _average_classes(per_class: Floats, weights: Indices | Mask) -> float | None:
    return float(np.average(per_class, weights=weights)) if weights.any() else None
