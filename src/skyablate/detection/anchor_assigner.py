"""Anchor matching and fitting, with the rules and constants of YOLOv5's recipe (Jocher et al., 2020)."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from scipy.cluster.vq import kmeans
from torch import Tensor

from skyablate.detection.assigner import Assigner, flatten_cell_indices, gather_priors, make_grid, make_level_layout
from skyablate.structures import Matches, Predictions, Targets, get_stride

# From YOLOv5's AutoAnchor: at a coverage of 98% or less, refit to the boxes of at least 2 pixels, in 1000 steps.
REFIT_COVERAGE = 0.98
MIN_FITTED_SIDE = 2
SEARCH_STEP_COUNT = 1000
# Sufficient to estimate a dozen anchors; more boxes would only increase the search time.
FIT_SAMPLE_SIZE = 4096


class AnchorAssigner(Assigner):
    """Matches a box to the anchors within `max_ratio` of its sides, in its center cell and two nearest neighbors."""

    anchors: Tensor  # (levels, anchors per cell, 2): width and height in pixels

    def __init__(
        self, levels: Sequence[str], anchors: Mapping[str, Sequence[Sequence[float]]], max_ratio: float, refit: bool
    ) -> None:
        if max_ratio <= 1:
            raise ValueError(f"max_ratio must be above 1, not {max_ratio}")
        sizes = torch.tensor([anchors[level] for level in levels], dtype=torch.float32)
        super().__init__([get_stride(level) for level in levels], priors_per_cell=sizes.shape[1])
        self.register_buffer("anchors", sizes)
        self.max_ratio, self.refit = max_ratio, refit
        self.fit_policy = "coverage"  # or fit or keep; training sets it before it calls `fit`

    def fit(self, sizes: Tensor) -> Tensor:
        usable_sizes = sizes[sizes.amax(dim=1) >= MIN_FITTED_SIDE]
        is_due = self.fit_policy == "fit" or (self.fit_policy == "coverage" and self.has_low_coverage(sizes))
        if self.refit and len(usable_sizes) and is_due:
            fitted_anchors = _fit_anchors(usable_sizes, self.anchors.numel() // 2, self.max_ratio)
            old_count, new_count = (
                self._find_covered(sizes, anchors).sum() for anchors in (self.anchors, fitted_anchors)
            )
            if self.fit_policy == "fit" or new_count > old_count:
                self.anchors.copy_(fitted_anchors.view_as(self.anchors))
        return self._find_covered(sizes, self.anchors)

    def has_low_coverage(self, sizes: Tensor) -> bool:
        return bool(self._find_covered(sizes, self.anchors).float().mean() <= REFIT_COVERAGE)

    def _find_covered(self, sizes: Tensor, anchors: Tensor) -> Tensor:
        """Return a mask (N,) of the `sizes` (N, 2) that match at least one of `anchors`."""
        return _compute_side_ratios(sizes[:, None], anchors.view(-1, 2)).amin(dim=1) < self.max_ratio

    def decode(self, predictions: Predictions) -> Tensor:
        prior_counts = [rows * columns * self.priors_per_cell for rows, columns in predictions.grids]
        boxes = []
        for raw_boxes, grid, stride, anchors in zip(
            predictions.boxes.split(prior_counts, dim=1), predictions.grids, self.strides, self.anchors, strict=True
        ):
            cells = make_grid(grid, raw_boxes.device)[:, None]
            boxes_by_cell = raw_boxes.unflatten(1, (-1, self.priors_per_cell))
            boxes.append(_decode_boxes(boxes_by_cell, cells, stride, anchors).flatten(1, 2))
        return torch.cat(boxes, dim=1)

    def match(self, predictions: Predictions, targets: Targets) -> Matches:
        """Evaluate all candidates at once, in a layout of (levels, 3 cells, anchors, targets)."""
        device, anchor_count = targets.boxes.device, self.priors_per_cell
        layout = make_level_layout(predictions, self.strides, device)
        grids, strides = (tensor[:, None, None, None] for tensor in layout)
        anchors = self.anchors[:, None, :, None]
        top_left, bottom_right = targets.boxes.split(2, dim=1)

        cells, counts = _find_nearest_cells((top_left + bottom_right) / 2 / strides, grids)
        is_within_ratio = _compute_side_ratios(bottom_right - top_left, anchors) < self.max_ratio
        counts = counts * is_within_ratio * ~targets.find_padding()
        level_counts = counts.sum(dim=(1, 2, 3))

        priors = flatten_cell_indices(cells, grids) * anchor_count + torch.arange(anchor_count, device=device)[:, None]
        priors = priors + targets.images * predictions.boxes.shape[1]
        return Matches(
            priors=priors.flatten(),
            targets=torch.arange(len(targets.boxes), device=device).expand_as(counts).flatten(),
            boxes=_decode_boxes(gather_priors(predictions.boxes, priors), cells, strides, anchors).flatten(0, 3),
            # Each loss term is a mean within a level, and a sum over levels.
            weights=(counts / level_counts.clamp(min=1).view(-1, 1, 1, 1)).flatten(),
            per_level=level_counts,
        )


def _decode_boxes(raw_boxes: Tensor, cells: Tensor, strides: Tensor | int, anchors: Tensor) -> Tensor:
    """Return xyxy boxes (..., 4) with center = (cell + 2 sigmoid - 0.5) x stride and size = (2 sigmoid)^2 x anchor."""
    # bfloat16 cannot distinguish 636 from 637, so coordinates are always float32.
    offsets, scales = (2 * raw_boxes.float().sigmoid()).split(2, dim=-1)
    centers = (cells + offsets - 0.5) * strides
    half_sizes = scales.square() * anchors / 2
    return torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)


def _find_nearest_cells(centers: Tensor, grids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cell of each center and its nearest neighbors in x and y (levels, 3, 1, n, 2), and their match counts.

    `centers` (levels, 1, 1, n, 2) and `grids` (levels, 1, 1, 1, 2) are xy, in cells. The counts are (levels, 3, 1, n).
    """
    center_cells = torch.minimum(centers.long().clamp(min=0), grids - 1)
    offsets = centers - center_cells
    steps = ((offsets > 0.5) & (centers < grids - 1)).long() - ((offsets < 0.5) & (centers > 1)).long()
    axes = torch.eye(2, dtype=torch.long, device=centers.device)
    cells = torch.cat([center_cells, center_cells + steps * axes[0], center_cells + steps * axes[1]], dim=1)
    # YOLOv5 counts the center cell twice if the center lies exactly on its edge. Equal losses require the same.
    is_on_edge = (offsets == 0) & (centers < grids - 1)
    return cells, torch.cat([1 + is_on_edge.sum(dim=-1), *steps.abs().unbind(dim=-1)], dim=1)


def _compute_side_ratios(sizes: Tensor, anchors: Tensor) -> Tensor:
    """Return the maximum (...) of the width and height ratios and their inverses. The inputs (..., 2) broadcast."""
    ratios = sizes / anchors
    return torch.maximum(ratios, 1 / ratios).amax(dim=-1)


def _fit_anchors(sizes: Tensor, anchor_count: int, max_ratio: float) -> Tensor:
    """Return (anchor_count, 2) anchors for `sizes` (n, 2), smallest first.

    As in YOLOv5's AutoAnchor, k-means initializes a random search whose fitness is the mean best side ratio. The seed
    is fixed, so that all rows and seeds of a study get the same anchors.
    """
    rng = np.random.default_rng(0)
    # The matching rule compares ratios, which are distances between logarithms.
    log_sizes = np.log(rng.choice(sizes.numpy(), FIT_SAMPLE_SIZE))
    best_anchors = np.resize(kmeans(log_sizes, anchor_count, iter=3, rng=rng)[0], (anchor_count, 2))
    widths, heights = np.ascontiguousarray(log_sizes.T)

    def compute_fitness(anchors: np.ndarray) -> float:
        distances = np.maximum(abs(widths - anchors[:, :1]), abs(heights - anchors[:, 1:])).min(axis=0)
        return float(np.mean(np.exp(-distances) * (distances < np.log(max_ratio))))

    best_fitness = compute_fitness(best_anchors)
    for _ in range(SEARCH_STEP_COUNT):
        candidate = best_anchors + 0.1 * rng.random() * rng.standard_normal(best_anchors.shape, dtype=np.float32)
        if (fitness := compute_fitness(candidate)) > best_fitness:
            best_anchors, best_fitness = candidate, fitness
    return torch.from_numpy(np.exp(best_anchors[best_anchors.sum(axis=1).argsort()]))
