"""The `criterion` group, which converts matches to loss terms without a loop over images or a device synchronization.

Contract: `Criterion(box_loss, input_size, **options)` receives the `loss` option and the side of the training images in
pixels. `forward(predictions, targets, matches)` receives the head's `Predictions`, the batch's `Targets` and the
assigner's `Matches`. It returns a dict of named float32 scalars, gains applied, whose sum is the loss per image.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, pad

from skyablate.detection import box_losses
from skyablate.detection.assigner import gather_priors
from skyablate.detection.box_distribution import compute_pair_distribution_losses
from skyablate.structures import Matches, Predictions, Targets

BoxLoss = Callable[[Tensor, Tensor], Tensor]


def apply_box_loss(box_loss: BoxLoss, matches: Matches, target_boxes: Tensor) -> Tensor:
    """Return the loss (m,) of each pair of `matches`, including rejected pairs, against `target_boxes` (m, 4)."""
    if isinstance(box_loss, nn.Module) and "weights" in inspect.signature(box_loss.forward).parameters:
        return box_loss(matches.boxes, target_boxes, weights=matches.weights)
    return box_loss(matches.boxes, target_boxes)


def compute_score_logits(predictions: Predictions) -> Tensor:
    """Return the float32 logits (batch, priors, num_classes) of the scores, which include the objectness, if any."""
    is_sigmoid = predictions.objectness is None and not predictions.softmax
    return predictions.classes.float() if is_sigmoid else predictions.compute_scores().logit(1e-7)


class Criterion(nn.Module):
    """The `box`, `objectness` and `class` terms of YOLOv5's recipe (Jocher et al., 2020).

    As in that recipe, the gains apply to 3 levels, 80 classes and 640 pixels, and are scaled to the actual values.
    `level_balance` holds one list of objectness weights for each level count.
    """

    def __init__(
        self,
        box_loss: BoxLoss,
        input_size: int,
        box_gain: float,
        objectness_gain: float,
        class_gain: float,
        level_balance: Mapping[str, Sequence[float]],
    ) -> None:
        super().__init__()
        self.box_loss, self.box_gain = box_loss, float(box_gain)
        self.objectness_gain = objectness_gain * (input_size / 640) ** 2
        self.class_gain = class_gain / 80
        self.level_balance = {len(weights): weights for weights in level_balance.values()}

    def forward(self, predictions: Predictions, targets: Targets, matches: Matches) -> dict[str, Tensor]:
        target_boxes = targets.boxes.index_select(0, matches.targets)
        pair_losses = apply_box_loss(self.box_loss, matches, target_boxes)
        # The objectness target is CIoU for every `box_loss`, so that an ablation of the loss varies one factor.
        quality = 1 - box_losses.ciou(matches.boxes.detach(), target_boxes)
        terms = {
            "box": self.box_gain * (pair_losses * matches.weights).sum(),
            "objectness": self.objectness_gain * self._compute_objectness_loss(predictions, matches, quality),
            "class": self.class_gain * self._compute_class_loss(predictions, targets, matches),
        }
        return {name: term * (3 / len(predictions.grids)) for name, term in terms.items()}

    def _compute_objectness_loss(self, predictions: Predictions, matches: Matches, quality: Tensor) -> Tensor:
        """Return the cross-entropy with `quality` (m,). A head without objectness uses its maximum class logit."""
        objectness = predictions.objectness
        logits = (predictions.classes.amax(dim=-1) if objectness is None else objectness).float()
        # A prior with several matches uses the last, as in YOLOv5. Index assignment would depend on the thread order.
        # The indices start at 1, and 0 means unmatched.
        match_indices = torch.arange(1, len(quality) + 1, device=logits.device) * (matches.weights > 0)
        last_indices = match_indices.new_zeros(logits.numel()).scatter_reduce_(0, matches.priors, match_indices, "amax")
        target_scores = pad(quality.clamp(min=0), (1, 0)).index_select(0, last_indices)
        losses = binary_cross_entropy_with_logits(logits, target_scores.view_as(logits), reduction="none")
        cell_counts = [rows * columns for rows, columns in predictions.grids]
        level_losses = losses.split([count * logits.shape[1] // sum(cell_counts) for count in cell_counts], dim=1)
        balance = self.level_balance[len(cell_counts)]
        return torch.stack([loss.mean() * weight for loss, weight in zip(level_losses, balance, strict=True)]).sum()

    def _compute_class_loss(self, predictions: Predictions, targets: Targets, matches: Matches) -> Tensor:
        """Return the sum over classes, which equals YOLOv5's mean times the `num_classes` factor of its gain."""
        logits = gather_priors(predictions.classes, matches.priors).float()
        if logits.shape[1] == 1:
            return logits.new_zeros(())
        labels = targets.labels.index_select(0, matches.targets)
        if predictions.softmax:
            return (cross_entropy(logits, labels, reduction="none") * matches.weights).sum()
        one_hot = torch.zeros_like(logits).scatter_(1, labels[:, None], 1.0)
        losses = binary_cross_entropy_with_logits(logits, one_hot, reduction="none")
        return (losses.sum(dim=1) * matches.weights).sum()


class QualityCriterion(nn.Module):
    """Trains class scores to predict the IoU of their box, by the quality focal loss (Li et al., 2020, section 3).

    The `quality` term covers every score of every prior, and `class` is the softmax cross-entropy of each match. All
    terms are divided by the match count, so they do not depend on `input_size`.
    """

    def __init__(
        self,
        box_loss: BoxLoss,
        input_size: int,
        box_gain: float,
        quality_gain: float,
        class_gain: float,
        focus: float,
        distribution_gain: float = 0.5,
    ) -> None:
        super().__init__()
        if focus < 1:
            raise ValueError(f"focus must be at least 1, not {focus}")
        self.box_loss, self.focus, self.distribution_gain = box_loss, focus, distribution_gain
        self.gains = {"box": float(box_gain), "quality": float(quality_gain), "class": float(class_gain)}

    def forward(self, predictions: Predictions, targets: Targets, matches: Matches) -> dict[str, Tensor]:
        target_boxes, labels = (field.index_select(0, matches.targets) for field in (targets.boxes, targets.labels))
        is_accepted = matches.weights > 0
        quality = (1 - box_losses.iou(matches.boxes.detach(), target_boxes)) * is_accepted
        match_count = is_accepted.sum().clamp(min=1)
        weights = is_accepted / match_count
        class_logits = gather_priors(predictions.classes, matches.priors).float()
        terms = {
            "box": (apply_box_loss(self.box_loss, matches, target_boxes) * weights).sum(),
            "quality": self._compute_focal_loss(predictions, matches.priors, labels, quality) / match_count,
            "class": (cross_entropy(class_logits, labels, reduction="none") * weights).sum(),
        }
        terms = {name: self.gains[name] * term for name, term in terms.items()}
        if (losses := compute_pair_distribution_losses(predictions, matches)) is not None:
            terms["distribution"] = self.distribution_gain * (losses * weights).sum()
        return terms

    def _compute_focal_loss(self, predictions: Predictions, priors: Tensor, labels: Tensor, quality: Tensor) -> Tensor:
        """Return the sum of |score - target|^focus x cross-entropy. The score includes the objectness, if any."""
        logits = compute_score_logits(predictions).flatten()
        indices = priors * predictions.classes.shape[2] + labels
        target_scores = torch.zeros_like(logits).scatter_reduce_(0, indices, quality, "amax")
        losses = binary_cross_entropy_with_logits(logits, target_scores, reduction="none")
        return (losses * (logits.sigmoid() - target_scores).abs().pow(self.focus)).sum()
