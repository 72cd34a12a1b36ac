"""A cluster bootstrap of mAP50 over the scored split.

Frames of one flight show the same streets and often the same objects, so whole sequences are resampled. Every run
is scored on the same resamples, which pairs the rows. Matching is per image, so it is done once for all resamples.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy

from skyablate.analysis.summary_types import ALPHA, Interval
from skyablate.data.sequences import find_frames, get_source_name
from skyablate.metrics.box_table import Floats, Indices, Mask
from skyablate.metrics.matching import MatchTable
from skyablate.records import Split

# `image` if the file names show no sequence, and `sequence segment` if they show too few.
ResamplingUnit = Literal["sequence", "sequence segment", "image"]

RESAMPLE_COUNT = 1000
MIN_GROUP_COUNT = 10
_RECALL_THRESHOLDS = np.linspace(0, 1, 101)
_CHUNK_ELEMENT_COUNT = 250_000  # true positives x resamples per chunk, so that the arrays fit in the CPU cache


@dataclass(frozen=True)
class Resamples:
    unit: ResamplingUnit
    group_indices: Indices  # (images,)
    weights: Indices  # (1 + RESAMPLE_COUNT, groups), each group's multiplicity; row 0 is the original split


@dataclass(frozen=True)
class BootstrapEstimate:
    """mAP50, or a difference in mAP50, averaged over seeds. The interval excludes the variance between seeds."""

    estimate: float
    interval: Interval  # 95% percentile interval, not adjusted for the number of rows
    seed_count: int


@dataclass(frozen=True)
class BootstrapResult:
    unit: ResamplingUnit
    group_count: int
    resample_count: int
    map50: BootstrapEstimate
    difference: BootstrapEstimate | None  # from the baseline; None without a common seed, or on different data


def draw_resamples(split: Split) -> Resamples:
    """Resample the groups of correlated images of `split`."""
    unit, groups = _group_images(split)
    indices, group_count = np.empty(len(split.records), np.int64), len(groups)
    for group_index, group in enumerate(groups):
        indices[group] = group_index
    counts = np.random.default_rng(0).multinomial(group_count, np.full(group_count, 1 / group_count), RESAMPLE_COUNT)
    return Resamples(unit, indices, np.vstack([np.ones(group_count, np.int64), counts]))


def _group_images(split: Split) -> tuple[ResamplingUnit, list[list[int]]]:
    """Return the record indices of each sequence. An image outside any sequence is a group with its Roboflow copies.

    Below MIN_GROUP_COUNT groups, the longest is halved repeatedly, as in a block bootstrap (Carlstein, 1986).
    """
    numbered: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for index, (record, frame) in enumerate(zip(split.records, find_frames(split.records, split.classes), strict=True)):
        numbered[frame.sequence if frame else get_source_name(record)].append((frame.number if frame else 0, index))
    groups = [[index for _, index in sorted(numbered[name])] for name in sorted(numbered)]
    while len(groups) < min(MIN_GROUP_COUNT, len(split.records)):
        groups.sort(key=len)
        longest = groups.pop()
        groups += [longest[: len(longest) // 2], longest[len(longest) // 2 :]]
    if len(groups) == len(split.records):
        return "image", [[index] for index in range(len(groups))]
    return "sequence" if len(groups) == len(numbered) else "sequence segment", groups


def summarize_bootstrap(
    resamples: Resamples, row: Mapping[int, Floats], baseline: Mapping[int, Floats], *, is_paired: bool = True
) -> BootstrapResult | None:
    """Compute percentile intervals. `row` and `baseline` map a seed to its mAP50 under each of `resamples.weights`.

    The difference uses the seeds that both have, or all their seeds unless `is_paired`.
    """
    group_count = resamples.weights.shape[1]
    if group_count < 2:
        return None
    differences = [row[seed] - baseline[seed] for seed in row if seed in baseline]
    if baseline and not is_paired:
        differences = [values - np.mean(list(baseline.values()), axis=0) for values in row.values()]
    map50, difference = _compute_estimate(list(row.values())), _compute_estimate(differences) if differences else None
    return BootstrapResult(resamples.unit, group_count, RESAMPLE_COUNT, map50, difference)


def _compute_estimate(per_seed: list[Floats]) -> BootstrapEstimate:
    means = np.mean(per_seed, axis=0)  # NaN for a resample without ground truth
    low, high = np.nanquantile(means[1:], [ALPHA / 2, 1 - ALPHA / 2]).tolist()
    return BootstrapEstimate(float(means[0]), (low, high), len(per_seed))


def compute_weighted_map50(table: MatchTable, group_indices: Indices, weights: Indices) -> Floats:
    """Return (resamples,): the `coco` mAP50, given `group_indices` (images,) and `weights` (resamples, groups).

    As in the scorer, a class without ground truth is excluded from the mean. If all classes are, the result is NaN.
    """
    row = table.thresholds.index(0.5)
    true_positives, ground_truth = table.true_positives[row], table.ground_truth
    ap_sums, class_counts = np.zeros(len(weights)), np.zeros(len(weights))
    for label in np.unique(ground_truth.labels):
        gt_groups = group_indices[ground_truth.image_indices[ground_truth.labels == label]]
        gt_counts = weights @ np.bincount(gt_groups, minlength=weights.shape[1])
        class_counts += gt_counts > 0
        mask = (table.labels == label) & ~table.ignored[row]
        if true_positives[mask].any():
            ap_sums += _compute_class_ap(
                true_positives[mask], group_indices[table.image_indices[mask]], weights, gt_counts
            )
    return np.divide(ap_sums, class_counts, out=np.full_like(ap_sums, np.nan), where=class_counts > 0)


def _compute_class_ap(is_tp: Mask, groups: Indices, weights: Indices, gt_counts: Indices) -> Floats:
    """Return (resamples,) AP of detections in descending score order. Precision increases only at a true positive."""
    tp_count = int(is_tp.sum())
    next_tp: Indices = np.cumsum(is_tp) - is_tp
    mask = next_tp < tp_count
    # (true positives, groups): the detections after the previous true positive, up to and including this one.
    increments = scipy.sparse.csr_array(
        (np.ones(mask.sum(), np.int64), (next_tp[mask], groups[mask])), shape=(tp_count, weights.shape[1])
    )
    aps, chunk_size = [], max(_CHUNK_ELEMENT_COUNT // tp_count, 16)
    for start in range(0, len(weights), chunk_size):
        chunk = weights[start : start + chunk_size]
        tp_counts = np.cumsum(chunk[:, groups[is_tp]], axis=1)
        precision = tp_counts / np.cumsum((increments @ chunk.T).T, axis=1).clip(min=1)
        aps.append(_interpolate_ap(tp_counts, precision, gt_counts[start : start + chunk_size]))
    return np.concatenate(aps)


def _interpolate_ap(tp_counts: Indices, precision: Floats, gt_counts: Indices) -> Floats:
    """Return the 101-point interpolated AP from `tp_counts` and `precision`, both (resamples, true positives)."""
    totals = gt_counts.clip(min=1)[:, None]
    # The fewest true positives that reach each recall threshold, compared in floating point as in the scorer.
    required = np.rint(_RECALL_THRESHOLDS * totals).astype(np.int64)
    required += required / totals < _RECALL_THRESHOLDS
    # The offsets make all resamples one ascending sequence, so that one search and one reduction suffice.
    offsets = np.arange(len(tp_counts))[:, None] * (totals.max() + 1)
    starts = np.searchsorted((tp_counts + offsets).ravel(), (required + offsets).ravel())
    max_precision = np.maximum.reduceat(np.append(precision, 0), starts).reshape(len(tp_counts), -1)
    max_precision[required > tp_counts[:, -1:]] = 0
    return np.maximum.accumulate(max_precision[:, ::-1], axis=1).mean(axis=1)
