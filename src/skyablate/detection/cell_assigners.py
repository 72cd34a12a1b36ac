"""The anchor-free assigners: one prior per cell, and a 5x5 window of candidate cells per target and level.

The window makes time and memory proportional to the target count instead of targets x cells.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy

from skyablate.detection.assigner import (
    Assigner,
    flatten_cell_indices,
    gather_class_scores,
    gather_priors,
    make_grid,
    make_level_layout,
)
from skyablate.detection.box_losses import iou
from skyablate.detection.distances import collapse_inverted_boxes, decode_distances, encode_distances
from skyablate.structures import Matches, Predictions, Targets, get_stride

WINDOW_RADIUS = 2
WINDOW_SIZE = 2 * WINDOW_RADIUS + 1
MAX_LOG_SIZE = 8.0
# Exceeds every other SimOTA cost, and is small enough for float32 to resolve their differences.
OUTSIDE_BOX_COST = 1000.0
# Added to the IoU and the score, so that distance determines the alignment while both are near 0.
ALIGNMENT_EPSILON = 0.01
MIN_RELATIVE_ALIGNMENT = 0.1


class Candidates(NamedTuple):
    """The window of cells around each target's center on each level, in a layout of (levels x 25, targets)."""

    priors: Tensor  # indices into the flattened (batch, priors)
    is_valid: Tensor  # false for a cell outside the grid, and for a padding target
    centers: Tensor  # (..., 2), the cell's center in pixels
    boxes: Tensor  # (..., 4), the cell's decoded box, with gradient
    ious: Tensor  # the IoU of that box with the target
    encoded: Tensor  # (..., 4), the raw box that decodes to the target at this cell


class CellAssigner(Assigner):
    """Matches up to `top_k` cells to a target. `base_size` is the box side, in strides, of a raw output of 0."""

    def __init__(self, levels: Sequence[str], top_k: int, base_size: float = 1) -> None:
        super().__init__([get_stride(level) for level in levels], priors_per_cell=1)
        if not 1 <= top_k <= WINDOW_SIZE**2:
            raise ValueError(f"top_k must be from 1 to {WINDOW_SIZE**2}, not {top_k}")
        self.top_k, self.base_size = top_k, base_size

    def fit(self, sizes: Tensor) -> Tensor:
        return torch.ones(len(sizes), dtype=torch.bool)

    def decode(self, predictions: Predictions) -> Tensor:
        level_boxes = predictions.boxes.split([rows * columns for rows, columns in predictions.grids], dim=1)
        grids = (make_grid(grid, predictions.boxes.device) for grid in predictions.grids)
        boxes = torch.cat(list(map(partial(self._decode_boxes, predictions), level_boxes, grids, self.strides)), dim=1)
        return collapse_inverted_boxes(boxes) if predictions.has_distances else boxes

    def _decode_boxes(
        self, predictions: Predictions, raw_boxes: Tensor, cells: Tensor, strides: Tensor | int
    ) -> Tensor:
        """Return xyxy (..., 4): center = (cell + 0.5 + offset) x stride, size = exp(raw) x base_size x stride."""
        if predictions.has_distances:
            return decode_distances(raw_boxes.float(), (cells + 0.5) * strides, strides)
        offsets, log_sizes = raw_boxes.float().split(2, dim=-1)
        centers = (cells + 0.5 + offsets) * strides
        half_sizes = log_sizes.clamp(max=MAX_LOG_SIZE).exp() * (strides * self.base_size / 2)
        return torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)

    def _gather_candidates(self, predictions: Predictions, targets: Targets) -> Candidates:
        device = targets.boxes.device
        grids, strides = (tensor[:, None, None] for tensor in make_level_layout(predictions, self.strides, device))
        top_left, bottom_right = targets.boxes.split(2, dim=1)
        centers = (top_left + bottom_right) / 2 / strides
        window = centers.long() + make_grid((WINDOW_SIZE, WINDOW_SIZE), device)[:, None] - WINDOW_RADIUS
        cells = torch.minimum(window.clamp(min=0), grids - 1)
        priors = flatten_cell_indices(cells, grids) + targets.images * predictions.boxes.shape[1]
        boxes = self._decode_boxes(predictions, gather_priors(predictions.boxes, priors), cells, strides)
        ious = 1 - iou(boxes.detach().flatten(0, 2), targets.boxes.expand_as(boxes).flatten(0, 2)).view_as(priors)
        if predictions.has_distances:
            encoded = encode_distances(targets.boxes, (cells + 0.5) * strides, strides)
        else:
            log_sizes = ((bottom_right - top_left) / (strides * self.base_size)).log()
            encoded = torch.cat([centers - cells - 0.5, log_sizes.expand_as(cells)], dim=-1)
        is_valid = (cells == window).all(dim=-1) & ~targets.find_padding()
        fields = priors, is_valid, (cells + 0.5) * strides, boxes, ious, encoded
        return Candidates(*(field.flatten(0, 1) for field in fields))

    def _make_matches(self, predictions: Predictions, candidates: Candidates, top: Tensor, costs: Tensor) -> Matches:
        """Pair each target with the candidates at indices `top` (top_k, targets), and reject infinite `costs`."""
        priors, level_count = candidates.priors.gather(0, top).flatten(), len(self.strides)
        is_accepted = _resolve_conflicts(priors, costs.flatten(), predictions.boxes.shape[:2].numel()).long()
        box_indices = top[..., None].expand(-1, -1, 4)
        return Matches(
            priors=priors,
            targets=torch.arange(top.shape[1], device=top.device).repeat(self.top_k),
            boxes=candidates.boxes.gather(0, box_indices).flatten(0, 1),
            # The weights sum to the level count, as in `AnchorAssigner`, so that the same gains apply.
            weights=is_accepted * (level_count / is_accepted.sum().clamp(min=1)),
            per_level=is_accepted.new_zeros(level_count).index_add_(0, top.flatten() // WINDOW_SIZE**2, is_accepted),
            encoded=candidates.encoded.gather(0, box_indices).flatten(0, 1),
        )


class SimOta(CellAssigner):
    """SimOTA (Ge et al., YOLOX, 2021, eq. 1): matches a target to the cells with the lowest class and IoU cost.

    Deviation: the cells of a large box outside the window, to which YOLOX gives a prohibitive cost, are not candidates.
    The loss terms are those of the `criterion` option, not YOLOX's.
    """

    def __init__(self, levels: Sequence[str], top_k: int, iou_weight: float) -> None:
        super().__init__(levels, top_k)
        self.iou_weight = iou_weight

    def match(self, predictions: Predictions, targets: Targets) -> Matches:
        priors, is_valid, centers, _, ious, _ = candidates = self._gather_candidates(predictions, targets)
        with torch.no_grad():
            is_inside = ((centers > targets.boxes[:, :2]) & (centers < targets.boxes[:, 2:])).all(dim=-1)
            costs = _compute_class_costs(predictions, priors, targets.labels) - self.iou_weight * (ious + 1e-8).log()
            costs = (costs + OUTSIDE_BOX_COST * ~is_inside).masked_fill(~is_valid, torch.inf)
            dynamic_k = (ious * is_valid).topk(self.top_k, dim=0).values.sum(dim=0).floor().clamp(min=1)
            costs, top_indices = costs.topk(self.top_k, dim=0, largest=False)
            costs = costs.masked_fill(torch.arange(self.top_k, device=costs.device)[:, None] >= dynamic_k, torch.inf)
        return self._make_matches(predictions, candidates, top_indices, costs)


class NearestCells(CellAssigner):
    """Task-aligned assignment (Feng et al., TOOD, 2021, eq. 9), adapted to tiny objects.

    alignment = Gaussian x IoU^iou_power x score^score_power. The Gaussian replaces TOOD's rule that a cell must lie
    inside the box, which leaves a box smaller than a cell unmatched. Its standard deviation is `spread` times the box
    side, and at least half of the finest stride.
    """

    def __init__(self, levels: Sequence[str], top_k: int, spread: float, iou_power: float, score_power: float) -> None:
        super().__init__(levels, top_k, base_size=3)
        self.spread, self.iou_power, self.score_power = spread, iou_power, score_power

    def match(self, predictions: Predictions, targets: Targets) -> Matches:
        priors, is_valid, centers, _, ious, _ = candidates = self._gather_candidates(predictions, targets)
        with torch.no_grad():
            top_left, bottom_right = targets.boxes.split(2, dim=1)
            sigmas = (self.spread * (bottom_right - top_left)).clamp(min=self.strides[0] / 2)
            scores = gather_class_scores(predictions, priors).gather(2, targets.labels.expand_as(priors)[..., None])
            costs = (
                ((centers - (top_left + bottom_right) / 2) / sigmas).square().sum(dim=-1) / 2
                - self.iou_power * (ious + ALIGNMENT_EPSILON).log()
                - self.score_power * (scores.squeeze(2) + ALIGNMENT_EPSILON).log()
            )
            costs, top_indices = costs.masked_fill(~is_valid, torch.inf).topk(self.top_k, dim=0, largest=False)
            # A cell far below the target's best alignment stays available to another target, or is background.
            costs = costs.masked_fill((costs[:1] - costs).exp() < MIN_RELATIVE_ALIGNMENT, torch.inf)
        return self._make_matches(predictions, candidates, top_indices, costs)


def _compute_class_costs(predictions: Predictions, priors: Tensor, labels: Tensor) -> Tensor:
    """Return the binary cross-entropy between the scores at `priors` (..., n) and the one-hot `labels` (n,)."""
    # A NaN must reach the loss, which reports it, instead of failing the range check of `binary_cross_entropy`.
    scores = gather_class_scores(predictions, priors).sqrt().nan_to_num()
    one_hot = labels[:, None] == torch.arange(scores.shape[-1], device=labels.device)
    return binary_cross_entropy(scores, one_hot.float().expand_as(scores), reduction="none").sum(dim=-1)


def _resolve_conflicts(priors: Tensor, costs: Tensor, prior_count: int) -> Tensor:
    """Return a mask (m,) that selects the pair with the lowest finite cost for each prior, and the first of a tie."""
    min_costs = costs.new_full((prior_count,), torch.inf).scatter_reduce_(0, priors, costs, "amin")
    is_rejected = (costs > min_costs.index_select(0, priors)) | costs.isinf()
    indices = torch.arange(len(priors), device=priors.device).masked_fill(is_rejected, len(priors))
    first_indices = indices.new_full((prior_count,), len(priors)).scatter_reduce_(0, priors, indices, "amin")
    return ~is_rejected & (indices == first_indices.index_select(0, priors))
