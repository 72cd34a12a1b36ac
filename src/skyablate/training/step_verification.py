"""The checks that a replayed step computes what an eager step computes."""

import logging
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skyablate.errors import SkyablateError
from skyablate.nn.kernels.activations import get_activation_spec
from skyablate.nn.kernels.norm_activation import apply_norm_activation, enable_cuda_kernels

# The largest relative differences from the eager step, for the loss terms and buffers, and for the gradient. A replay
# runs the same kernels, and differs only by the order of atomic additions. A compiled step also rounds differently.
REPLAY_TOLERANCES, COMPILED_TOLERANCES = (1e-3, 0.05), (0.05, 0.5)
# Added to the denominator of a relative difference, for values near zero.
MIN_MAGNITUDE = 0.1
# Above the rounding error of bf16, which is 0.4% at most.
KERNEL_TOLERANCE = 0.01

logger = logging.getLogger(__name__)


class AttributeSnapshot:
    """The Python state that is reachable from `roots`, which a CUDA graph holds as constants.

    It follows submodules, containers and callable objects. Tensors count by identity and `requires_grad`.
    """

    def __init__(self, **roots: Any) -> None:
        self._entries: dict[tuple[Any, ...], tuple[Any, Any, bool]] = {}  # container, value and requires_grad
        self._visited_ids: set[int] = set()
        self._visit_attributes((), roots)

    def find_difference(self, other: "AttributeSnapshot") -> str | None:
        """Return the dotted name of an attribute that differs in `other`, or None."""
        paths = list(self._entries.keys() ^ other._entries.keys()) or (
            path for path, entry in self._entries.items() if not _is_same_entry(entry, other._entries[path])
        )
        for path in paths:
            return ".".join(str(key) for key in path if key not in ("_modules", "_buffers", "_parameters"))
        return None

    def restore(self) -> None:
        for path, (container, value, _) in self._entries.items():
            if isinstance(container, dict) or (isinstance(container, list) and path[-1] < len(container)):
                container[path[-1]] = value

    def _visit_attributes(self, path: tuple[Any, ...], container: Any) -> None:
        for key, value in container.items() if isinstance(container, dict) else enumerate(container):
            is_container = isinstance(value, dict | list | tuple)
            if not is_container:
                self._entries[*path, key] = container, value, isinstance(value, Tensor) and value.requires_grad
            children = value if is_container else getattr(value, "__dict__", None) if callable(value) else None
            if children and not isinstance(value, type) and id(children) not in self._visited_ids:
                self._visited_ids.add(id(children))
                self._visit_attributes((*path, key), children)


def _is_same_entry(first: tuple[Any, Any, bool], second: tuple[Any, Any, bool]) -> bool:
    if first[1] is second[1]:
        return first[2] == second[2]
    return all(isinstance(entry[1], int | float | str) for entry in (first, second)) and first[1] == second[1]


def check_outputs_close(actual: list[Tensor], expected: list[Tensor], tolerances: tuple[float, float]) -> None:
    """Raise unless the loss terms, the buffers and the gradient in `actual` are close to those in `expected`."""
    value_tolerance, gradient_tolerance = tolerances
    limits = {"loss terms": value_tolerance, "buffers": value_tolerance, "gradients": gradient_tolerance}
    for (name, limit), actual_values, expected_values in zip(limits.items(), actual, expected, strict=True):
        # An fp16 overflow is a valid outcome, which the scaler handles. A non-finite loss is the NaN check's to report.
        if not expected_values.isfinite().all() and not actual_values.isfinite().all():
            continue
        errors = actual_values - expected_values
        if name == "gradients":
            difference = (errors.norm() / expected_values.norm().clamp(min=1e-30)).item()
        else:
            difference = (errors.abs() / (expected_values.abs() + MIN_MAGNITUDE)).max().item()
        logger.info("The fast step's %s differ from the eager step's by %.1e.", name, difference)
        if not difference <= limit:
            raise SkyablateError(f"its {name} differ from the eager step's by {difference:.1%}.")


def verify_triton_kernels(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Raise unless the fused kernels agree with torch's float32 layers, for each activation of `model`.

    A whole network cannot show this, since its batch norms amplify differences in rounding. The random map has a
    partial tile of channels and several tiles per chunk, and its gradient is a slice, as from a concatenation.
    """
    generator = torch.Generator().manual_seed(0)
    x, grad_y = torch.randn(2, 71, 69, 160, generator=generator).to(device, dtype).permute(0, 3, 1, 2).chunk(2, dim=1)
    activations = {get_activation_spec(module): module for module in model.modules() if get_activation_spec(module)}
    for activation in activations.values():
        results = []
        for is_fused in (True, False):
            norm, inputs = nn.BatchNorm2d(80, device=device), (x if is_fused else x.float()).detach().requires_grad_()
            with enable_cuda_kernels(is_fused):
                y = apply_norm_activation(inputs, norm, activation)
            gradients = torch.autograd.grad(y, [inputs, norm.weight, norm.bias], grad_y.to(y.dtype))
            results.append([tensor.detach().float() for tensor in (y, *gradients, *norm.buffers())])
        for actual, expected in zip(*results, strict=True):
            if not (actual - expected).norm() <= KERNEL_TOLERANCE * expected.norm():
                raise SkyablateError(f"the kernel for {activation} differs from torch's layers.")


@contextmanager
def preserve_state(tensors: list[Tensor], device: torch.device) -> Iterator[None]:
    """Restore the values of `tensors` and torch's random state after the block."""
    saved_values = [tensor.clone() for tensor in tensors]
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        for tensor, values in zip(tensors, saved_values, strict=True):
            tensor.detach().copy_(values)


@contextmanager
def forbid_host_dependence(model: nn.Module, criterion: Any, device: torch.device) -> Iterator[None]:
    """Raise if the block does what no graph replays: call a hook, read the device, or change state on the host."""

    def get_host_rng_states() -> list[Any]:
        torch_state = torch.get_rng_state().tolist() if device.type == "cuda" else None
        return [random.getstate(), repr(np.random.get_state()), torch_state]

    for name, module in model.named_modules():
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
            raise SkyablateError(f"the module '{name}' has a hook, which a CUDA graph would not call.")
    attributes, rng_states = AttributeSnapshot(detector=model, criterion=criterion), get_host_rng_states()
    _set_sync_debug_mode(device, "error")
    try:
        yield
    finally:
        _set_sync_debug_mode(device, "default")
    if changed_name := attributes.find_difference(AttributeSnapshot(detector=model, criterion=criterion)):
        raise SkyablateError(f"the step assigns the Python attribute {changed_name}, which a CUDA graph cannot replay.")
    if get_host_rng_states() != rng_states:
        raise SkyablateError("the step draws random numbers on the host, which a CUDA graph cannot replay.")


def _set_sync_debug_mode(device: torch.device, mode: str) -> None:
    if device.type == "cuda":
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode(mode)
