"""Task-aligned assignment (Feng et al., TOOD, 2021, section 3.2), as YOLOv8, YOLO11 and YOLO26 use it.

The candidates are one flat list of the (target, cell) pairs whose cell lies inside the target. The list has a fixed
capacity, so shapes do not depend on values, and memory is not proportional to targets x cells.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from skyablate.detection.assigner import Assigner, gather_priors, gather_scores, make_grid, make_level_layout
from skyablate.detection.box_distribution import compute_expectation
from skyablate.detection.box_losses import ciou
from skyablate.detection.distances import collapse_inverted_boxes, decode_distances, encode_distances
from skyablate.structures import Matches, Predictions, Targets, get_stride

# The capacity of the list. It suffices unless the boxes of a batch cover its images more than 4 times over.
PAIRS_PER_PRIOR, MIN_PAIR_CAPACITY = 4, 2**16
# For a head that does not predict distances, a raw output r is a distance of BASE_DISTANCE x exp(r) strides.
BASE_DISTANCE, MAX_LOG_DISTANCE = 2.0, 6.0
ALIGNMENT_EPSILON = 1e-9
MAX_INT32 = 2**31 - 1


class _Pairs(NamedTuple):
    """The candidate pairs, grouped by target. Unused entries follow them."""

    targets: Tensor  # (pairs,)
    priors: Tensor  # (pairs,), indices into the flattened (batch, priors)
    is_used: Tensor  # (pairs,)
    starts: Tensor  # (targets,), the index of each target's first pair
    counts: Tensor  # (targets,)


class TaskAligned(Assigner):
    """Matches a target to the `top_k` cells inside it with the highest score^score_power x CIoU^iou_power.

    Sides shorter than the second stride are extended to it for the inside test, so that tiny boxes have candidates.
    One-to-one predictions get the best cell that remains of `one_to_one_top_k` after conflicts are resolved.
    """

    def __init__(
        self, levels: Sequence[str], top_k: int, one_to_one_top_k: int, score_power: float, iou_power: float
    ) -> None:
        super().__init__([get_stride(level) for level in levels], priors_per_cell=1)
        if min(top_k, one_to_one_top_k) < 1:
            raise ValueError("top_k and one_to_one_top_k must be at least 1")
        self.top_k, self.one_to_one_top_k = top_k, one_to_one_top_k
        self.score_power, self.iou_power = score_power, iou_power

    def fit(self, sizes: Tensor) -> Tensor:
        return torch.ones(len(sizes), dtype=torch.bool)

    def decode(self, predictions: Predictions) -> Tensor:
        return collapse_inverted_boxes(_decode_boxes(predictions, predictions.boxes, self._make_cells(predictions)))

    def match(self, predictions: Predictions, targets: Targets) -> Matches:
        pairs, cells = self._list_pairs(predictions, targets), self._make_cells(predictions)
        matches = self._match_pairs(predictions, targets, pairs, cells)
        if predictions.auxiliary is None:
            return matches
        return matches._replace(auxiliary=self._match_pairs(predictions.auxiliary, targets, pairs, cells))

    def _make_cells(self, predictions: Predictions) -> Tensor:
        """Return the x and y of each cell's center in pixels, and its stride: (priors, 3)."""
        centers = (make_grid(grid, predictions.boxes.device) + 0.5 for grid in predictions.grids)
        rows = (torch.cat([xy, torch.ones_like(xy[:, :1])], dim=1) for xy in centers)
        return torch.cat([values * stride for values, stride in zip(rows, self.strides, strict=True)])

    def _list_pairs(self, predictions: Predictions, targets: Targets) -> _Pairs:
        """List the cells inside each target. Above the capacity, the largest targets list evenly spaced cells."""
        device, (batch_size, prior_count) = targets.boxes.device, predictions.boxes.shape[:2]
        grids, strides = make_level_layout(predictions, self.strides, device)
        top_left, bottom_right = targets.boxes[:, None].split(2, dim=2)
        margins = (self.strides[1] - (bottom_right - top_left)).clamp(min=0) / 2
        # The first cell and the cell count along x and y, as (targets, levels, 2).
        firsts = (((top_left - margins) / strides - 0.5).floor().long() + 1).clamp(min=0)
        sizes = (torch.minimum(((bottom_right + margins) / strides - 0.5).ceil().long(), grids) - firsts).clamp(min=0)
        level_counts = sizes[..., 0] * sizes[..., 1] * ~targets.find_padding()[:, None]
        level_ends = level_counts.cumsum(dim=1)
        capacity = max(PAIRS_PER_PRIOR * batch_size * prior_count, MIN_PAIR_CAPACITY)
        counts = _limit_counts(level_ends[:, -1], capacity)
        ends = counts.cumsum(dim=0)
        starts = ends - counts

        indices = torch.arange(_count_entries(counts, capacity), device=device)
        owners = torch.searchsorted(ends, indices, right=True)
        is_used, owners = owners < len(counts), owners.clamp(max=len(counts) - 1)
        # The pair's rank among all the cells inside its target, and then among those of its level.
        owner_level_ends = level_ends.index_select(0, owners)
        ranks = (indices - starts.take(owners)) * owner_level_ends[:, -1] // counts.take(owners).clamp(min=1)
        levels = (ranks[:, None] >= owner_level_ends[:, :-1]).sum(dim=1)
        windows = owners * len(self.strides) + levels  # indices into the flattened (targets, levels)
        ranks = ranks - (level_ends - level_counts).take(windows)
        cell_counts, widths = grids[:, 0] * grids[:, 1], sizes[..., 0].take(windows).clamp(min=1)
        first_priors = cell_counts.cumsum(0) - cell_counts + firsts[..., 1] * grids[:, 0] + firsts[..., 0]
        first_priors = first_priors + targets.images[:, None] * prior_count
        priors = first_priors.take(windows) + ranks // widths * grids[:, 0].take(levels) + ranks % widths
        # Unused entries are spread over all priors, because a GPU serializes the writes to one address.
        priors = torch.where(is_used, priors, indices % (batch_size * prior_count))
        return _Pairs(owners, priors, is_used, starts, counts)

    def _match_pairs(self, predictions: Predictions, targets: Targets, pairs: _Pairs, cells: Tensor) -> Matches:
        target_count, level_count = len(targets.boxes), len(self.strides)
        with torch.no_grad():
            pair_cells = cells.index_select(0, pairs.priors % len(cells))
            boxes = _decode_boxes(predictions, gather_priors(predictions.boxes, pairs.priors), pair_cells)
            # A NaN must reach the loss, which reports it, instead of corrupting the sort keys.
            ious = (1 - ciou(boxes, targets.boxes.index_select(0, pairs.targets))).nan_to_num().clamp(min=0)
            scores = gather_scores(predictions, pairs.priors, targets.labels.take(pairs.targets)).nan_to_num()
            alignments = scores.pow(self.score_power) * ious.pow(self.iou_power)
            top_k = self.one_to_one_top_k if predictions.is_one_to_one else self.top_k
            selected, is_accepted = _select_pairs(pairs, alignments, ious, top_k, predictions.boxes.shape[:2].numel())
            owners, ious, alignments = pairs.targets.take(selected), ious.take(selected), alignments.take(selected)
            entries = torch.arange(len(selected), device=selected.device)
            if predictions.is_one_to_one:
                is_accepted &= _find_best(alignments, is_accepted, owners, target_count).take(owners) == entries
            max_alignments, max_ious = (
                values.new_zeros(target_count).scatter_reduce_(0, owners, values * is_accepted, "amax").take(owners)
                for values in (alignments, ious)
            )
            priors = torch.where(
                is_accepted, pairs.priors.take(selected), entries % predictions.boxes.shape[:2].numel()
            )

        cells = cells.index_select(0, priors % len(cells))
        if predictions.has_distances and predictions.box_logits is not None:
            # The same values as `predictions.boxes`, without a backward pass through the softmax of every prior.
            raw_boxes = compute_expectation(predictions.box_logits.flatten(0, 1).index_select(0, priors), True)
        else:
            raw_boxes = gather_priors(predictions.boxes, priors)
        distances = encode_distances(targets.boxes.index_select(0, owners), cells[:, :2], cells[:, 2:])
        return Matches(
            priors=priors,
            targets=owners,
            boxes=_decode_boxes(predictions, raw_boxes, cells),
            # The weights sum to the level count, as in `AnchorAssigner`, so that the gains of each criterion apply.
            weights=is_accepted * (level_count / is_accepted.sum().clamp(min=1)),
            per_level=torch.stack([(is_accepted & (cells[:, 2] == stride)).sum() for stride in self.strides]),
            encoded=distances if predictions.has_distances else (distances.clamp(min=1e-3) / BASE_DISTANCE).log(),
            # The best cell of a target gets the target's highest IoU as its score (TOOD, section 3.2.2).
            scores=is_accepted * alignments * max_ious / (max_alignments + ALIGNMENT_EPSILON),
        )


def _decode_boxes(predictions: Predictions, raw_boxes: Tensor, cells: Tensor) -> Tensor:
    """Return the xyxy boxes (..., 4) for `raw_boxes` (..., 4) of `predictions` at `cells` (..., 3)."""
    distances = raw_boxes.float()
    if not predictions.has_distances:
        distances = BASE_DISTANCE * distances.clamp(max=MAX_LOG_DISTANCE).exp()
    return decode_distances(distances, cells[..., :2], cells[..., 2:])


def _count_entries(counts: Tensor, capacity: int) -> int:
    """Return the length of the list of pairs. A CPU replays no graph, so it omits the unused entries."""
    if not len(counts):
        return 0
    return max(int(counts.sum()), 1) if counts.is_cpu else capacity


def _limit_counts(counts: Tensor, capacity: int) -> Tensor:
    """Clamp `counts` (n,) to the highest limit under which their sum is at most `capacity`."""
    if not len(counts):
        return counts
    ascending = counts.sort().values
    remaining_counts = torch.arange(len(counts), 0, -1, device=counts.device)
    return torch.minimum(counts, ((capacity - ascending.cumsum(0) + ascending) // remaining_counts).amax())


def _to_sortable(values: Tensor) -> Tensor:
    """Return integers from 0 to `MAX_INT32` in the order of the non-negative float32 `values`: their bits."""
    return values.abs().view(torch.int32).long()


def _find_best(values: Tensor, is_eligible: Tensor, groups: Tensor, group_count: int) -> Tensor:
    """Return for each group the index of its highest eligible value, the first of a tie. -1 marks an empty group."""
    keys = (_to_sortable(values) + 1) * 2**31 + (MAX_INT32 - torch.arange(len(values), device=values.device))
    best_keys = keys.new_zeros(group_count).scatter_reduce_(0, groups, keys * is_eligible, "amax")
    return torch.where(best_keys > 0, MAX_INT32 - best_keys % 2**31, -1)


def _select_pairs(pairs: _Pairs, alignments: Tensor, ious: Tensor, top_k: int, prior_count: int) -> tuple[Tensor, ...]:
    """Return `top_k` pair indices per target, flattened, and a mask that accepts one of them for each selected prior.

    A prior that several targets select goes to the target with the highest IoU among all that contain it.
    """
    sort_keys = (pairs.targets + ~pairs.is_used) * 2**31 + (MAX_INT32 - _to_sortable(alignments))
    ranks = torch.arange(top_k, device=alignments.device)
    sorted_indices = (pairs.starts[:, None] + ranks).clamp(max=len(sort_keys) - 1).flatten()
    selected = sort_keys.argsort(stable=True).take(sorted_indices)
    is_valid, priors = (ranks < pairs.counts[:, None]).flatten(), pairs.priors.take(selected)

    # Each prior keeps the entry with the highest IoU, so it is contested if a second entry has a positive alignment.
    entries = torch.arange(len(selected), device=selected.device)
    is_accepted = _find_best(ious.take(selected), is_valid, priors, prior_count).take(priors) == entries
    is_rival = is_valid & ~is_accepted & (alignments.take(selected) > 0)
    is_contested = priors.new_zeros(prior_count).scatter_reduce_(0, priors, is_rival.long(), "amax").take(priors) > 0
    best_pairs = _find_best(ious, pairs.is_used, pairs.priors, prior_count).take(priors)
    return torch.where(is_contested, best_pairs, selected), is_accepted
