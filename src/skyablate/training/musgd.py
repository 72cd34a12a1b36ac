"""MuSGD, the optimizer of YOLO26 (Jocher and Qiu, 2025), and the recipe's choice between it and AdamW."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from skyablate.models.distance_head import DistanceBranches
from skyablate.training.muon import orthogonalize

MUON_WEIGHT = 0.2
CLASS_BRANCH_LR_FACTOR = 3
MAX_ADAMW_UPDATES = 10_000
BASE_LR = 0.01


class MuSgd(SGD):
    """Nesterov SGD, to which each kernel adds its orthogonalized Nesterov momentum (Jordan et al., Muon, 2024)."""

    def __init__(
        self, params: Any, lr: float, momentum: float, weight_decay: float, compute_precision: str = "float32"
    ) -> None:
        super().__init__(params, lr, momentum, weight_decay=weight_decay, nesterov=True, foreach=True)
        self.compute_precision = compute_precision

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        updates: list[tuple[torch.Tensor, torch.Tensor]] = []
        for group in self.param_groups:
            kernels_by_shape: dict[torch.Size, list[Any]] = {}
            for kernel in (parameter for parameter in group["params"] if parameter.ndim > 1):
                if kernel.grad is not None:
                    kernels_by_shape.setdefault(kernel.shape, []).append(kernel)
            for kernels in kernels_by_shape.values():
                directions = torch.stack([self._update_velocity(kernel, group["momentum"]) for kernel in kernels])
                steps = orthogonalize(directions.flatten(2), self.compute_precision).reshape(directions.shape)
                updates += zip(kernels, steps * (MUON_WEIGHT * group["lr"]), strict=True)
        super().step()
        for kernel, update in updates:
            kernel.detach().sub_(update)
        return loss

    def _update_velocity(self, kernel: Any, momentum: float) -> torch.Tensor:
        """Add the gradient of `kernel` to its moving average, and return the Nesterov direction."""
        state = self.state[kernel]
        if "velocity" not in state:
            state["velocity"] = torch.zeros_like(kernel.grad)
        return kernel.grad.lerp(state["velocity"].lerp_(kernel.grad, 1 - momentum), momentum)


def select_optimizer(
    groups: list[dict[str, Any]],
    lr: float | None,
    momentum: float,
    weight_decay: float,
    head: nn.Module | None = None,
    update_count: int = 0,
    compute_precision: str = "float32",
) -> Optimizer:
    """Build AdamW for a run of up to `MAX_ADAMW_UPDATES` updates, and otherwise MuSGD with faster class branches."""
    if update_count <= MAX_ADAMW_UPDATES:
        lr = round(BASE_LR / (4 + getattr(head, "num_classes", 1)), 6) if lr is None else lr
        return AdamW(groups, lr, (momentum, 0.999), weight_decay=weight_decay, fused=True)
    branches = [module for module in head.modules() if isinstance(module, DistanceBranches)] if head else []
    class_parameters = {parameter for module in branches for parameter in module.classes.parameters()}
    split_groups = [
        {**group, "params": members, "lr_factor": group["lr_factor"] * factor}
        for is_class, factor in ((False, 1), (True, CLASS_BRANCH_LR_FACTOR))
        for group in groups
        if (members := [parameter for parameter in group["params"] if (parameter in class_parameters) == is_class])
    ]
    return MuSgd(split_groups, BASE_LR if lr is None else lr, momentum, weight_decay, compute_precision)
