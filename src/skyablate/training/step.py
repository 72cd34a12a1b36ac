"""The computation of one training step, from a batch to its loss terms."""

import torch
from torch import Tensor, nn

from skyablate.detection import Criterion
from skyablate.models.detector import Detector, to_network_input
from skyablate.structures import Batch, Predictions, Targets
from skyablate.utils.device import autocast_to

LossTerms = dict[str, Tensor]


def forward_with_autocast(detector: Detector, images: Tensor, precision: str) -> Predictions:
    """Run `detector` on uint8 `images` (batch, height, width, 3), under autocast unless `precision` is float32."""
    with autocast_to(precision, images.device):
        return detector(to_network_input(images))


def apply_criterion(detector: Detector, criterion: Criterion, predictions: Predictions, targets: Targets) -> LossTerms:
    """Assign `targets` to priors and return the scalar loss terms. This runs outside autocast, in float32."""
    return criterion(predictions, targets, detector.assigner.match(predictions, targets))


def compute_losses(detector: Detector, criterion: Criterion, batch: Batch, precision: str) -> LossTerms:
    """Return the loss terms of `batch`, each per image."""
    return apply_criterion(detector, criterion, forward_with_autocast(detector, batch.images, precision), batch.targets)


def collect_modules(detector: Detector, criterion: Criterion) -> nn.ModuleList:
    """Return the modules that hold a step's parameters and buffers. A user's criterion can be a plain callable."""
    return nn.ModuleList([detector, criterion] if isinstance(criterion, nn.Module) else [detector])


def sum_losses(terms: LossTerms) -> Tensor:
    return torch.stack(list(terms.values())).sum()


def make_dummy_batch(batch_size: int, side: int, boxes_per_image: int, device: torch.device | None = None) -> Batch:
    """Return random square images with boxes of class 0, whose sides are 8 to 48 pixels long."""
    image_indices = torch.arange(batch_size * boxes_per_image, device=device) // boxes_per_image
    corners, sizes = torch.rand(2, len(image_indices), 2, device=device)
    boxes = torch.cat([corners * (side - 48), corners * (side - 48) + 8 + sizes * 40], dim=1)
    images = torch.randint(256, (batch_size, side, side, 3), dtype=torch.uint8, device=device)
    return Batch(images, Targets(boxes, torch.zeros_like(image_indices), image_indices))
