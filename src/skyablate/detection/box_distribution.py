"""A distribution over bins for each of a box's four raw values (Li et al., Generalized Focal Loss, 2020, eq. 5, 6).

With `has_distances`, the values are the paper's distances to the box's sides, and bin i has the value i. Otherwise they
are the assigner's signed raw values, because a cell that is matched to a tiny box may lie outside it.
"""

import torch
from torch import Tensor

from skyablate.structures import Matches, Predictions

MAX_BIN_VALUE = 3.0
# A target distance stays this far below the last bin, which a mean can only approach.
DISTANCE_MARGIN = 0.01


def make_bin_values(bin_count: int, device: torch.device | None = None, has_distances: bool = False) -> Tensor:
    if has_distances:
        return torch.arange(float(bin_count), device=device)
    return torch.linspace(-MAX_BIN_VALUE, MAX_BIN_VALUE, bin_count, device=device)


def compute_expectation(logits: Tensor, has_distances: bool = False) -> Tensor:
    """Return the mean (...) of the bin values under the softmax of `logits` (..., bins)."""
    bin_values = make_bin_values(logits.shape[-1], logits.device, has_distances)
    return (logits.float().softmax(dim=-1) * bin_values).sum(dim=-1)


def compute_distribution_loss(logits: Tensor, targets: Tensor, has_distances: bool = False) -> Tensor:
    """Return the cross-entropy (...) of `logits` (..., bins) with `targets` (...), interpolated between two bins."""
    bin_count = logits.shape[-1]
    limits = (0, bin_count - 1 - DISTANCE_MARGIN) if has_distances else (-MAX_BIN_VALUE, MAX_BIN_VALUE)
    errors = (targets.clamp(*limits)[..., None] - make_bin_values(bin_count, logits.device, has_distances)).abs()
    bin_weights = (1 - (errors if has_distances else errors * (bin_count - 1) / (2 * MAX_BIN_VALUE))).clamp(min=0)
    return -(bin_weights * logits.float().log_softmax(dim=-1)).sum(dim=-1)


def compute_pair_distribution_losses(predictions: Predictions, matches: Matches) -> Tensor | None:
    """Return each pair's mean loss (m,) over its four values, or None without distributions or encoded targets."""
    if predictions.box_logits is None or matches.encoded is None:
        return None
    logits = predictions.box_logits.flatten(0, 1).index_select(0, matches.priors)
    return compute_distribution_loss(logits, matches.encoded, predictions.has_distances).mean(dim=1)
