"""What our own CPU kernels and our own Muon gain, beside torch's layers and `timm.optim.Muon` in the same run."""

import os
import sys
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from unittest.mock import patch

import torch
from timm.optim import Muon as TimmMuon

from skyablate.builders import build_criterion, build_detector, build_optimizer_factory
from skyablate.config.composer import Composer
from skyablate.training.lr_scheduler import build_parameter_groups
from skyablate.training.step import compute_losses, make_dummy_batch, sum_losses
from skyablate.utils.device import get_device_name, select_precision
from skyablate.utils.processes import ALLOCATOR_TUNABLES

# The modules that decide whether a tensor goes through a kernel.
KERNEL_MODULES = ("nn.kernels.norm_activation", "nn.kernels.window_pooling", "nn.layers.channels_last")
CPU = torch.device("cpu")


def measure_milliseconds(function: Callable[[], object], repeat_count: int) -> float:
    """Return the fastest of `repeat_count` calls."""
    return 1000 * min(timeit.repeat(function, number=1, repeat=repeat_count))


def compare_kernels(model: str, precision: str) -> None:
    settings = Composer().compose_settings([f"model={model}", "budget=paper"])
    detector, criterion, batch = build_detector(settings, 10), build_criterion(settings), make_dummy_batch(8, 640, 100)

    def run_step() -> None:
        sum_losses(compute_losses(detector, criterion, batch, precision)).backward()

    with ExitStack() as stack:
        for module in KERNEL_MODULES:
            stack.enter_context(patch(f"skyablate.{module}.is_cpu_training_input", lambda _: False))
        torch_time = measure_milliseconds(run_step, 3)
    kernel_time = measure_milliseconds(run_step, 3)
    print(f"{model}: torch's layers {torch_time:.0f} ms, kernels {kernel_time:.0f} ms, {torch_time / kernel_time:.2f}x")


def compare_muon(*overrides: str) -> None:
    settings = Composer().compose_settings(overrides)
    detector = build_detector(settings, 10)
    gradients = {
        parameter: torch.randn_like(parameter) for parameter in detector.parameters() if parameter.requires_grad
    }

    def time_update(optimizer: torch.optim.Optimizer) -> float:
        def run_optimizer_step() -> None:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient.clone()
            optimizer.step()

        return measure_milliseconds(run_optimizer_step, 4)

    timm_time = time_update(TimmMuon(list(gradients), nesterov=True))
    our_time = time_update(build_optimizer_factory(settings)(build_parameter_groups(detector)))
    print(f"{' '.join(overrides)}: timm's Muon {timm_time:.0f} ms, ours {our_time:.0f} ms, {timm_time / our_time:.1f}x")


def main() -> None:
    # As in a job. glibc reads these settings when a process starts.
    if os.environ.get("GLIBC_TUNABLES") != ALLOCATOR_TUNABLES:
        os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, "GLIBC_TUNABLES": ALLOCATOR_TUNABLES})
    precision = select_precision("auto", CPU)
    print(f"{get_device_name(CPU)}, {precision}. Forward and backward pass of 8 images at 640 px:")
    for model in ("yolov5s", "lsa_yolo"):
        compare_kernels(model, precision)
    print("One optimizer update:")
    compare_muon("model=sky_n", "budget=paper")
    compare_muon("model=yolov5s", "budget=quick")


if __name__ == "__main__":
    main()
