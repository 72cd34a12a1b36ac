"""Wise-IoU v3, a box loss with a dynamic non-monotonic focusing factor (Tong et al., 2023, arXiv 2301.10051)."""

import torch
from torch import Tensor, distributed, nn

from skyablate.detection.box_losses import EPSILON, compute_geometry


class WiseIou(nn.Module):
    """r x exp(center distance^2 / enclosing diagonal^2) x (1 - IoU), where r and the diagonal are detached.

    r = beta / (`delta` x `alpha`^(beta - `delta`)), and the outlier degree beta is 1 - IoU over its running mean. The
    mean starts at 1, and each training step moves it by the fraction `momentum` toward the batch's mean over all ranks.
    """

    running_mean: Tensor

    def __init__(self, alpha: float = 1.9, delta: float = 3.0, momentum: float = 0.01) -> None:
        super().__init__()
        if alpha <= 0 or delta <= 0 or not 0 <= momentum <= 1:
            raise ValueError("alpha and delta must be positive, and momentum must be from 0 to 1")
        self.alpha, self.delta, self.momentum = alpha, delta, momentum
        self.register_buffer("running_mean", torch.ones(()))

    def forward(self, predicted: Tensor, target: Tensor, weights: Tensor) -> Tensor:
        """Return the losses (n,) of two sets of xyxy boxes (n, 4). `weights` (n,) weight the batch's mean."""
        pair = compute_geometry(predicted, target)
        iou_losses = 1 - pair.iou
        if self.training:
            self._update_running_mean(iou_losses.detach(), weights.detach())
        outlier_degree = iou_losses.detach() / self.running_mean.clamp(min=EPSILON)
        focus = outlier_degree / self.delta * self.alpha ** (self.delta - outlier_degree)
        diagonal_sq = pair.enclosing_size.detach().square().sum(dim=1) + EPSILON
        return focus * (pair.center_offset.square().sum(dim=1) / diagonal_sq).exp() * iou_losses

    def _update_running_mean(self, iou_losses: Tensor, weights: Tensor) -> None:
        sums = torch.stack([(iou_losses * weights).sum(), weights.sum()])
        # A checkpoint stores only the buffers of rank 0, so all ranks must have the same mean.
        if distributed.is_initialized():
            distributed.all_reduce(sums)
        loss_sum, weight_sum = sums
        self.running_mean.lerp_(loss_sum / weight_sum.clamp(min=EPSILON), self.momentum * (weight_sum > 0))
