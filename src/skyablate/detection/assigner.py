"""The contract of the `assigner` group, and index arithmetic for priors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from skyablate.structures import Matches, Predictions, Targets


class Assigner(nn.Module, ABC):
    """Defines the priors, decodes their boxes and matches them to targets. Its buffers are saved with the weights.

    A subclass is built as `Assigner(levels, **options)`, where `levels` names the head's levels, finest first. It
    passes their `strides` to this constructor, with the number of boxes that the head must predict per cell.
    """

    def __init__(self, strides: Sequence[int], priors_per_cell: int) -> None:
        super().__init__()
        self.strides = tuple(strides)
        self.priors_per_cell = priors_per_cell

    @abstractmethod
    def fit(self, sizes: Tensor) -> Tensor:
        """Adapt the priors to the training boxes' widths and heights (n, 2); return a mask (n,) of matchable boxes."""

    @abstractmethod
    def decode(self, predictions: Predictions) -> Tensor:
        """Convert the raw `predictions.boxes` (batch, priors, 4) to float32 xyxy pixels of the same shape."""

    @abstractmethod
    def match(self, predictions: Predictions, targets: Targets) -> Matches:
        """Return m (prior, target) pairs for the n `targets`. Rejected pairs and padding rows get a weight of 0."""


def make_grid(grid: tuple[int, int], device: torch.device) -> Tensor:
    """Return the x and y indices (cells, 2) of a `grid` of (rows, columns), in row-major order."""
    ys, xs = (torch.arange(length, device=device) for length in grid)
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1).view(-1, 2)


def make_level_layout(predictions: Predictions, strides: Sequence[int], device: torch.device) -> tuple[Tensor, ...]:
    """Return the column and row count (levels, 2) and the stride (levels, 1) of each level."""
    values = [value for grid, stride in zip(predictions.grids, strides, strict=True) for value in (*grid[::-1], stride)]
    # Filled on the device, because a CUDA graph cannot capture a copy from the host.
    layout = torch.stack([torch.full((), value, device=device) for value in values]).view(-1, 3)
    return tuple(layout.split(2, dim=1))


def flatten_cell_indices(cells: Tensor, grids: Tensor) -> Tensor:
    """Convert xy `cells` (levels, ..., 2) on xy `grids` (levels, ..., 2) to indices (levels, ...) over all levels."""
    cell_counts = grids[..., 0] * grids[..., 1]
    return cell_counts.cumsum(0) - cell_counts + cells[..., 1] * grids[..., 0] + cells[..., 0]


def gather_priors(values: Tensor, priors: Tensor) -> Tensor:
    """Return the rows (..., k) of `values` (batch, priors, k) at the flat indices `priors` (...)."""
    return values.flatten(0, 1).index_select(0, priors.flatten()).view(*priors.shape, values.shape[2])


def gather_class_scores(predictions: Predictions, priors: Tensor) -> Tensor:
    """Return the scores (..., num_classes) at the flat indices `priors` (...)."""
    objectness = predictions.objectness
    return predictions._replace(
        objectness=None if objectness is None else gather_priors(objectness[..., None], priors).squeeze(-1),
        classes=gather_priors(predictions.classes, priors),
    ).compute_scores()


def gather_scores(predictions: Predictions, priors: Tensor, labels: Tensor) -> Tensor:
    """Return the score (m,) of the class `labels` (m,) at each of the flat indices `priors` (m,)."""
    indices = priors * predictions.classes.shape[2] + labels
    if predictions.objectness is None and not predictions.softmax:
        return predictions.classes.flatten().index_select(0, indices).float().sigmoid()
    return predictions.compute_scores().flatten().index_select(0, indices)
