"""The loss terms of YOLOv8, YOLO11 and YOLO26."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from skyablate.detection import box_losses
from skyablate.detection.box_distribution import compute_pair_distribution_losses
from skyablate.detection.criterion import BoxLoss, apply_box_loss, compute_score_logits
from skyablate.structures import Matches, Predictions, Targets

INITIAL_AUXILIARY_WEIGHT, FINAL_AUXILIARY_WEIGHT = 0.8, 0.1


class TaskAlignedCriterion(nn.Module):
    """Trains class scores toward the assigner's soft targets, which also weight each box (Feng et al., TOOD, 2021).

    `class` is the binary cross-entropy of every score. The third term is `distribution`, the distribution focal loss
    (Li et al., 2020, eq. 6), or for a head without bins `l1`, the mean error of a box's sides relative to `input_size`.
    All terms are divided by the sum of the soft targets. For an assigner that gives none, they are the IoUs.
    """

    def __init__(
        self, box_loss: BoxLoss, input_size: int, box_gain: float, class_gain: float, distribution_gain: float
    ) -> None:
        super().__init__()
        self.box_loss, self.input_size = box_loss, input_size
        self.box_gain, self.class_gain, self.distribution_gain = map(float, (box_gain, class_gain, distribution_gain))

    def forward(self, predictions: Predictions, targets: Targets, matches: Matches) -> dict[str, Tensor]:
        target_boxes, labels = (field.index_select(0, matches.targets) for field in (targets.boxes, targets.labels))
        scores = matches.scores
        if scores is None:
            scores = (1 - box_losses.iou(matches.boxes.detach(), target_boxes)) * (matches.weights > 0)
        logits = compute_score_logits(predictions)
        matched_logits = logits.flatten().index_select(0, matches.priors * logits.shape[2] + labels)
        terms = {
            "box": self.box_gain * (apply_box_loss(self.box_loss, matches, target_boxes) * scores).sum(),
            # The cross-entropy of a logit x with a target t is softplus(x) - t x, so no dense targets are needed.
            "class": self.class_gain * (softplus(logits).sum() - (matched_logits * scores).sum()),
        }
        name, losses = "distribution", compute_pair_distribution_losses(predictions, matches)
        if losses is None:
            name, losses = "l1", (matches.boxes - target_boxes).abs().mean(dim=1) / self.input_size
        terms[name] = self.distribution_gain * (losses * scores).sum()
        total_score = scores.sum().clamp(min=1)
        return {name: term / total_score for name, term in terms.items()}


class DualCriterion(nn.Module):
    """Applies `criterion` to the one-to-one predictions and to the auxiliary one-to-many predictions of a head.

    As in YOLO26's progressive loss, the weight moves linearly from the latter to the former over the epochs.
    """

    auxiliary_weight: Tensor

    def __init__(self, criterion: Callable[[Predictions, Targets, Matches], dict[str, Tensor]]) -> None:
        super().__init__()
        self.criterion = criterion
        # A tensor, because a CUDA graph would hold a Python number as a constant.
        self.register_buffer("auxiliary_weight", torch.tensor(INITIAL_AUXILIARY_WEIGHT), persistent=False)

    def set_epoch(self, epoch: int, epoch_count: int) -> None:
        progress = min(epoch / max(epoch_count - 1, 1), 1)
        self.auxiliary_weight.fill_(INITIAL_AUXILIARY_WEIGHT * (1 - progress) + FINAL_AUXILIARY_WEIGHT * progress)

    def forward(self, predictions: Predictions, targets: Targets, matches: Matches) -> dict[str, Tensor]:
        terms = self.criterion(predictions, targets, matches)
        if predictions.auxiliary is None or matches.auxiliary is None:
            return terms
        auxiliary_terms = self.criterion(predictions.auxiliary, targets, matches.auxiliary)
        return {name: term.lerp(auxiliary_terms[name], self.auxiliary_weight) for name, term in terms.items()}
