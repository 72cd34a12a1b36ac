"""Attention that passes the check before a sweep, and then goes wrong in training."""

import os
import random
import signal
import time
from pathlib import Path

import torch
from torch import nn

from skyablate.detection.box_losses import iou


class Faulty(nn.Module):
    """Misbehaves at training step `step`; if `unless_exists` is given, only until that file exists.

    A `hang` lasts until a file of that name with the suffix `.go` appears.
    """

    def __init__(self, channels, how, step, unless_exists=None):
        super().__init__()
        self.how, self.step, self.marker = how, step, unless_exists and Path(unless_exists)
        self.step_count = 0
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        self.step_count += self.training
        if self.training and self.step_count == self.step and not (self.marker and self.marker.exists()):
            if self.marker:
                self.marker.write_text(str(os.getpid()))
            if self.how == "nan":
                return x * float("nan")
            if self.how == "raise":
                raise RuntimeError("injected fault")
            if self.how == "hang":
                while not self.marker.with_suffix(".go").exists():
                    time.sleep(0.02)
            elif self.how == "memory":
                torch.empty(1 << 60, dtype=torch.uint8)
            else:
                os.kill(os.getpid(), signal.Signals[self.how])
        return self.dropout(x)


class Slow(nn.Module):
    """Makes each epoch long enough to be interrupted in."""

    def __init__(self, channels):
        super().__init__()
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        time.sleep(0.02 * self.training)
        return self.dropout(x)


def write_faulty_option(directory, name, how, step, unless_exists=None):
    """Write `attention=name` into a config directory."""
    (directory / "attention").mkdir(parents=True, exist_ok=True)
    marker = f"unless_exists: {unless_exists}\n" if unless_exists else ""
    (directory / "attention" / f"{name}.yaml").write_text(
        f"_target_: faulty_parts.Faulty\n_partial_: true\nhow: '{how}'\nstep: {step}\n{marker}"
    )
    return directory


class UncapturableBlock(nn.Module):
    """Attention that trains correctly in eager mode, and does something that a CUDA graph cannot replay."""

    def __init__(self, channels, how):
        super().__init__()
        self.how, self.call_count = how, 0
        self.register_buffer("running_mean", torch.zeros(()))

    def forward(self, x):
        match self.how:
            case "host_read":
                return x / max(x.detach().abs().mean().item(), 1)
            case "host_copy":
                return x * torch.tensor([0.5]).to(x.device, non_blocking=True)
            case "synchronize" if x.is_cuda:
                torch.cuda.synchronize()
            case "python_state":
                self.call_count += 1
                return x * (1 + self.call_count / 100)
            case "rebound_buffer":
                self.running_mean = 0.9 * self.running_mean + 0.1 * x.detach().float().mean()
            case "host_random":
                return x * (1 + 1e-6 * random.random())
        return x


class RunningMeanLoss(nn.Module):
    """An IoU loss over its running mean, with a learned gain. It counts its training step_count in a buffer."""

    def __init__(self, momentum=0.1):
        super().__init__()
        self.momentum, self.gain = momentum, nn.Parameter(torch.ones(()))
        self.register_buffer("mean", torch.ones(()))
        self.register_buffer("step_count", torch.zeros(()))

    def forward(self, predicted, target, weights):
        losses = iou(predicted, target)
        self.step_count += 1
        self.mean.lerp_((losses.detach() * weights).sum() / weights.sum().clamp(min=1e-9), self.momentum)
        return self.gain * losses / self.mean.clone()


def compute_count_normalized_loss(predicted, target):
    """A box loss that depends on the number of pairs, which padding changes."""
    return iou(predicted, target) * 1000 / len(target)
