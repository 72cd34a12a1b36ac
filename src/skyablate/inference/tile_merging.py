"""Merge the detections of overlapping tiles into one box per object, in time nearly linear in the number of boxes.

An object no larger than the overlap is complete in some tile. A larger one is detected in the full image, or else
stitched from its fragments in the tiles.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from skyablate.ops.boxes import clip_boxes, compute_iou
from skyablate.records import Detections, Labels

# A box that ends within this fraction of the tile size from an inner tile edge may be a fragment of a larger object.
EDGE_MARGIN_FRACTION, MIN_EDGE_MARGIN_PIXELS = 0.004, 1.5
SAME_OBJECT_IOU = 0.5
_QUERY_BATCH_SIZE = 4096
_CLASS_SPACING = 1e9  # pixels between two classes, on the third axis of the search tree


def merge_tiles(windows: Labels, per_tile: Sequence[Detections], full_image: Detections, nms_iou: float) -> Detections:
    """Merge `per_tile`, in tile coordinates, with `full_image`. Return image coordinates, by descending score."""
    # Smaller objects are complete in a tile. In a downscaled image, such a small box is usually a cluster of objects.
    longer_sides = (full_image.boxes[:, 2:] - full_image.boxes[:, :2]).max(axis=1)
    full_image = select_detections(full_image, longer_sides > _compute_min_overlap(windows))
    tile_indices = np.repeat(np.arange(len(windows)), [len(detections.scores) for detections in per_tile])
    tiled = _concatenate_detections(per_tile)
    tiled = Detections(tiled.boxes + windows[tile_indices][:, [0, 1, 0, 1]], tiled.scores, tiled.labels)
    is_truncated, is_covered = _find_truncated_boxes(tiled.boxes, windows, tile_indices)
    is_fragment = is_truncated & ~is_covered
    stitched = _stitch_fragments(select_detections(tiled, is_fragment), windows[tile_indices[is_fragment]], full_image)

    merged = _concatenate_detections([select_detections(tiled, ~is_truncated), stitched, full_image])
    merged = select_detections(merged, np.argsort(-merged.scores, kind="stable"))
    # The boxes of a small object differ more between two tiles than between two priors of one tile.
    return select_detections(merged, _suppress_duplicates(merged, min(nms_iou, SAME_OBJECT_IOU)))


def select_detections(detections: Detections, index: np.ndarray | slice) -> Detections:
    return Detections(detections.boxes[index], detections.scores[index], detections.labels[index])


def drop_empty_boxes(detections: Detections) -> Detections:
    """Remove the boxes that lay in the padding, and have therefore been clipped to zero area."""
    return select_detections(detections, (detections.boxes[:, 2:] - detections.boxes[:, :2]).min(axis=1) > 0)


def _concatenate_detections(parts: Sequence[Detections]) -> Detections:
    fields = ("boxes", "scores", "labels")
    return Detections(*(np.concatenate([getattr(part, field) for part in parts]) for field in fields))


def _compute_min_overlap(windows: Labels) -> float:
    """Return the smallest overlap of two adjacent tiles, in pixels."""
    overlaps = [np.unique(windows[:, axis + 2])[:-1] - np.unique(windows[:, axis])[1:] for axis in (0, 1)]
    return float(min(np.concatenate(overlaps), default=0))


def _find_truncated_boxes(boxes: np.ndarray, windows: Labels, tile_indices: Labels) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks (n,): the `boxes` that end at an inner tile edge, and those of them inside the adjacent tile."""
    margin = max(EDGE_MARGIN_FRACTION * (windows[0, 2:] - windows[0, :2]).max(), MIN_EDGE_MARGIN_PIXELS)
    is_truncated, is_covered = np.zeros((2, len(boxes)), bool)
    for axis in (0, 1):
        starts, ends = np.unique(windows[:, axis]), np.unique(windows[:, axis + 2])
        index = np.searchsorted(starts, windows[tile_indices, axis])
        low, high = boxes[:, axis], boxes[:, axis + 2]
        is_at_start = (index > 0) & (low < starts[index] + margin)
        is_at_end = (index < len(starts) - 1) & (high > ends[index] - margin)
        is_truncated |= is_at_start | is_at_end
        is_covered |= is_at_start & (high < ends[index - 1] - margin)
        is_covered |= is_at_end & (low > starts[(index + 1) % len(starts)] + margin)
    return is_truncated, is_covered


def _stitch_fragments(fragments: Detections, windows: Labels, full_image: Detections) -> Detections:
    """Merge the `fragments` of each object that is missing from `full_image`. `windows` has each fragment's tile."""
    order = np.argsort(-fragments.scores, kind="stable")
    candidates, windows = _concatenate_detections([select_detections(fragments, order), full_image]), windows[order]
    boxes, scores, count = candidates.boxes, candidates.scores, len(order)
    pairs = _find_overlapping_pairs(candidates, 0)

    fragment, other = pairs[(pairs[:, 0] < count) & (pairs[:, 1] >= count)].T
    is_in_full_image = _is_same_object(boxes[fragment], boxes[other], windows[fragment])
    is_unassigned = np.ones(count, bool)
    is_unassigned[fragment[is_in_full_image & _has_comparable_score(scores[other], scores[fragment])]] = False

    first, second = (pairs := pairs[pairs[:, 1] < count]).T
    neighbors: list[list[int]] = [[] for _ in range(count)]  # by descending score, because `pairs` is sorted
    is_linked = _is_same_object(boxes[first], boxes[second], clip_boxes(windows[first], windows[second]))
    for first, second in pairs[is_linked].tolist():
        neighbors[first].append(second)
        neighbors[second].append(first)

    seeds, merged_boxes, tile_keys = [], [], list(map(tuple, windows.tolist()))
    for seed in filter(is_unassigned.__getitem__, range(count)):
        is_unassigned[seed] = False
        group, used_tiles = [seed], {tile_keys[seed]}
        for member in group:  # a breadth-first search: the loop appends to `group`
            for index in filter(is_unassigned.__getitem__, neighbors[member]):
                if tile_keys[index] not in used_tiles and _has_comparable_score(scores[index], scores[seed]):
                    is_unassigned[index] = False
                    group.append(index)
                    used_tiles.add(tile_keys[index])
        seeds.append(seed)
        merged_boxes.append([*boxes[group, :2].min(axis=0), *boxes[group, 2:].max(axis=0)])
    return Detections(np.reshape(merged_boxes, (-1, 4)), scores[seeds], candidates.labels[seeds])


def _suppress_duplicates(detections: Detections, nms_iou: float) -> NDArray[np.bool_]:
    """Return the mask of the `detections`, given by descending score, that per-class NMS at `nms_iou` keeps."""
    is_kept = [True] * len(detections.scores)
    for first, second in _find_overlapping_pairs(detections, nms_iou).tolist():
        if is_kept[first]:
            is_kept[second] = False
    return np.array(is_kept, bool)


def _find_overlapping_pairs(detections: Detections, min_iou: float) -> Labels:
    """Return the sorted index pairs (pairs, 2), lower index first, of the boxes of one class with IoU > `min_iou`."""
    from scipy.spatial import KDTree  # imported lazily, because only tiled prediction needs it

    boxes = detections.boxes
    centers = np.column_stack([(boxes[:, :2] + boxes[:, 2:]) / 2, detections.labels * _CLASS_SPACING])
    # On each axis, the centers of such a pair are closer than (1 - min_iou) times the longest side of the two boxes.
    radii = (1 - min_iou) * (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
    tree, keys = KDTree(centers), [np.empty(0, np.int64)]
    for start in range(0, len(boxes), _QUERY_BATCH_SIZE):
        batch = slice(start, start + _QUERY_BATCH_SIZE)
        neighbors = tree.query_ball_point(centers[batch], radii[batch], p=np.inf, return_sorted=False)
        first = start + np.repeat(np.arange(len(neighbors)), list(map(len, neighbors)))
        second = np.fromiter(chain.from_iterable(neighbors), np.int64)
        is_pair = (first != second) & (compute_iou(boxes[first], boxes[second]) > min_iou)
        keys.append((np.minimum(first, second) * len(boxes) + np.maximum(first, second))[is_pair])
    return np.column_stack(np.divmod(np.unique(np.concatenate(keys)), max(len(boxes), 1)))


def _has_comparable_score(scores: np.ndarray, reference_score: np.ndarray) -> NDArray[np.bool_]:
    """Exclude the low-scoring boxes of a low `min_confidence`, which must not extend or replace a confident box."""
    return scores >= reference_score / 4


def _is_same_object(boxes1: np.ndarray, boxes2: np.ndarray, windows: np.ndarray) -> NDArray[np.bool_]:
    """Compare the boxes by their IoU inside `windows`. All three arguments are (..., 4), and broadcast."""
    return compute_iou(clip_boxes(boxes1, windows), clip_boxes(boxes2, windows)) > SAME_OBJECT_IOU
