"""The `scheduler` group, and YOLOv5's warm-up, gradient accumulation and parameter groups.

A scheduler is a function `(epoch, total_epochs, final_factor)` that returns the factor of the base learning rate.
`epoch` runs from 0 to `total_epochs`, and both exclude the initial `schedule.hold` phase.
"""

import math
from collections.abc import Callable
from typing import Any

from pytorch_lightning import Callback, Trainer
from torch import nn
from torch.optim import Optimizer

from skyablate.config.schema import ScheduleSettings
from skyablate.models.backbones.timm_backbone import PretrainedFeatureExtractor
from skyablate.training.progress import StepProgress


def compute_linear_factor(epoch: float, total_epochs: float, final_factor: float) -> float:
    """Decay linearly from 1 to `final_factor`, as YOLOv5 does by default."""
    return 1 - (1 - final_factor) * epoch / total_epochs


def compute_cosine_factor(epoch: float, total_epochs: float, final_factor: float) -> float:
    """Decay from 1 to `final_factor` along half a cosine period (Loshchilov and Hutter, SGDR, 2017, eq. 5)."""
    return final_factor + (1 - final_factor) * (1 + math.cos(math.pi * epoch / total_epochs)) / 2


def compute_constant_factor(epoch: float, total_epochs: float, final_factor: float) -> float:
    """Keep the base learning rate."""
    return 1.0


def build_parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Group the trainable parameters by role: kernels, which alone decay; biases; and scales, such as a norm's.

    Pretrained layers with their own `lr_factor` get a further group for each role.
    """
    lr_factors = {
        parameter: module.lr_factor
        for module in model.modules()
        if isinstance(module, PretrainedFeatureExtractor)
        for parameter in module.parameters()
    }
    groups: dict[tuple[str, float], list[nn.Parameter]] = {(role, 1): [] for role in ("kernels", "biases", "scales")}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            role = "kernels" if parameter.ndim > 1 else "biases" if name.endswith("bias") else "scales"
            groups.setdefault((role, lr_factors.get(parameter, 1)), []).append(parameter)
    return [{"role": role, "lr_factor": factor, "params": members} for (role, factor), members in groups.items()]


class Schedule(Callback):
    """The optimizer's hyperparameters and the accumulation length, as functions of the current `progress`."""

    def __init__(
        self,
        settings: ScheduleSettings,
        scheduler: Callable[[float, float, float], float],
        progress: StepProgress,
        batch_size: int,
    ) -> None:
        self.settings, self.scheduler, self.progress = settings, scheduler, progress
        self.warmup_steps = max(round(settings.warmup_epochs * progress.steps_per_epoch), settings.warmup_min_steps)
        self._accumulation_length = max(settings.images_per_update / batch_size, 1)
        # The loss is summed over an update's images, so the weight decay must grow with their number too.
        self._weight_decay_factor = round(self._accumulation_length) * batch_size / settings.images_per_update

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        self.set_hyperparameters(trainer.optimizers[0])

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if not self.progress.is_epoch_complete:
            self.set_hyperparameters(trainer.optimizers[0])

    def get_accumulation_length(self) -> int:
        """Return the number of batches whose gradients are summed into one update."""
        return round(self._interpolate_warmup(1, self._accumulation_length))

    def set_hyperparameters(self, optimizer: Optimizer) -> None:
        """Set each parameter group's learning rate, momentum and weight decay, from `optimizer.defaults`."""
        settings, defaults, epochs = self.settings, optimizer.defaults, self.progress.epochs
        hold_epochs = settings.hold * epochs
        decay_epoch = max(self.progress.get_epoch(fractional=settings.smooth) - hold_epochs, 0)
        lr = defaults["lr"] * self.scheduler(decay_epoch, epochs - hold_epochs, settings.final_lr_factor)
        for group in optimizer.param_groups:
            initial_lr = settings.warmup_bias_lr if group["role"] == "biases" else 0
            # Checkpoints of release 0.1.0 have no `lr_factor`.
            group["lr"] = self._interpolate_warmup(initial_lr, lr) * group.get("lr_factor", 1)
            if "weight_decay" in defaults:
                is_decayed = group["role"] == "kernels"
                group["weight_decay"] = defaults["weight_decay"] * self._weight_decay_factor * is_decayed
            if defaults.get("momentum"):
                group["momentum"] = self._interpolate_warmup(settings.warmup_momentum, defaults["momentum"])

    def _interpolate_warmup(self, start: float, end: float) -> float:
        step = self.progress.get_warmup_step(self.warmup_steps)
        return start + (end - start) * step / self.warmup_steps if step < self.warmup_steps else end
