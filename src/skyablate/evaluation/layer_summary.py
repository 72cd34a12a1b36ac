"""The measurements of `skyablate cost`, with the output shape, parameters and FLOPs of each layer."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from skyablate.builders import build_detector
from skyablate.config.schema import TYPICAL_IMAGE_SIZE, Settings
from skyablate.errors import SkyablateError
from skyablate.evaluation.profiling import count_cost, count_flops, count_parameters, measure_latency
from skyablate.inference.backends.torch import TorchBackend
from skyablate.inference.detector_loading import load_source_detector
from skyablate.inference.loading import ModelSource
from skyablate.nn.layers import ConvNorm
from skyablate.records import PADDING_GRAY
from skyablate.utils.device import select_device

REMAINDER_NAME = "(other)"


def measure_model_cost(
    model: ModelSource | tuple[Settings, int], image_size: tuple[int, int] | None, depth: int
) -> dict[str, Any]:
    """Return the cost, latency and layers of a trained `model`, or of an untrained (settings, num_classes)."""
    if isinstance(model, ModelSource):
        detector, class_names = load_source_detector(model)
        settings, num_classes = model.settings, len(class_names)
    else:
        settings, num_classes = model
        detector = build_detector(settings, num_classes).to(select_device(settings.device)).eval()
    image_size = image_size or (TYPICAL_IMAGE_SIZE if settings.input_size == "native" else (settings.input_size,) * 2)
    backend = TorchBackend(detector, settings.scoring)
    latency = measure_latency(backend, settings, np.full((*image_size[::-1], 3), PADDING_GRAY, np.uint8))
    cost = count_cost(detector, settings, [image_size])
    width, height = map(int, cost["gflops_input"].split("x"))
    layers = summarize_layers(detector, backend.prepare_input([np.zeros((height, width, 3), np.uint8)]), depth)
    return {"classes": num_classes, **cost, "fps": latency.pop("fps"), "latency": latency, "layers": layers}


@torch.no_grad()
def summarize_layers(model: nn.Module, images: Tensor, depth: int) -> list[dict[str, Any]]:
    """Return a row for each layer `depth` levels below `model`, in the order in which they run on `images`.

    The rows add up to the model's totals: layers that do not run follow, and then whatever lies outside the layers.
    """
    layers = {module: name for name, module in _list_layers(model, "", depth)}
    calls: dict[nn.Module, list[_RecordedCall]] = {}
    shapes: dict[nn.Module, list[list[int]]] = {}

    def record_call(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
        calls.setdefault(module, []).append(_RecordedCall(partial(module, *arguments, **keywords)))
        shapes.setdefault(module, [list(leaf.shape[1:]) for leaf in tree_leaves(output) if isinstance(leaf, Tensor)])

    with ExitStack() as hooks:
        for module in layers:
            hooks.enter_context(module.register_forward_hook(record_call, with_kwargs=True))
        total_flops = count_flops(model, images)["total"]
    rows: list[dict[str, Any]] = []
    for module in [*calls, *(module for module in layers if module not in calls and count_parameters(module))]:
        flops = sum(call.count_flops() for call in calls.get(module, ()))
        total_flops -= flops
        rows.append(
            _make_row(layers[module], type(module).__name__, shapes.get(module, []), count_parameters(module), flops)
        )
    remaining_parameters = count_parameters(model) - sum(row["parameters"] for row in rows)
    if remaining_parameters or total_flops:
        rows.append(_make_row(REMAINDER_NAME, "", [], remaining_parameters, total_flops))
    return rows


class _RecordedCall(nn.Module):
    def __init__(self, call: partial[Any]) -> None:
        super().__init__()
        self.forward = call

    def count_flops(self) -> int:
        with suppress(SkyablateError):  # the layer has no counted operation
            return count_flops(self)["total"]
        return 0


def _list_layers(parent: nn.Module, prefix: str, depth: int) -> Iterator[tuple[str, nn.Module]]:
    """Yield the descendants at `depth`. A `ConvNorm` is never split, and a container without `forward` always is."""
    for name, module in parent.named_children():
        is_container = type(module).forward is nn.Module.forward
        if list(module.children()) and not isinstance(module, ConvNorm) and (depth > 1 or is_container):
            yield from _list_layers(module, f"{prefix}{name}.", depth - 1)
        elif not isinstance(module, nn.Identity):
            yield f"{prefix}{name}", module


def _make_row(name: str, type_name: str, shapes: list[list[int]], parameters: int, flops: int) -> dict[str, Any]:
    return {"name": name, "type": type_name, "output_shapes": shapes, "parameters": parameters, "gflops": flops / 1e9}
