"""Exporting a detector to a temporary directory, and verifying the export's outputs against torch's."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from skyablate.errors import SkyablateError
from skyablate.inference import model_card
from skyablate.inference.backends.base import InferenceBackend
from skyablate.inference.backends.torch import TorchBackend
from skyablate.inference.export.fault_location import find_failing_modules
from skyablate.inference.export.graph import make_example_input, trace_detector, write_graph
from skyablate.inference.loading import ModelSource, load_backend
from skyablate.models.detector import Detector, to_network_input
from skyablate.records import PADDING_GRAY, Pixels

# Rounding errors are far below these limits. A size or a branch that tracing has frozen gives errors far above.
MAX_SCORE_ERROR, MAX_BOX_ERROR = 2e-3, 1e-2  # relative to the highest score, and to the box size
SIGMOID_ERROR = 1e-6  # ONNX Runtime approximates the sigmoid by a polynomial, with an absolute error


def make_export_target(
    source: ModelSource, classes: tuple[str, ...], stride: int, export_format: str, directory: Path, int8: bool = False
) -> ModelSource:
    """Return the path in `directory` and the model card for an export of `source`, which `write_graph` then writes."""
    settings = source.settings
    card = model_card.ModelCard(
        card_format=model_card.CARD_FORMAT,
        classes=list(classes),
        longer_side=None if settings.input_size == "native" else settings.input_size,
        stride=stride,
        padding_grey=PADDING_GRAY,
        preprocess=settings.preprocess,
        source=source.path.name,
        int8=int8,
        data_key=model_card.cache_data_config(settings.data) if settings.data else "",
        val_draw=model_card.get_val_split(settings.data),
        settings=model_card.redact_settings(settings),
        preprocess_code=model_card.hash_preprocess_code(settings),
    )
    return ModelSource(export_format, directory / f"model{model_card.EXPORT_SUFFIXES[export_format]}", settings, card)


def export_and_verify_onnx(
    reference: TorchBackend, target: ModelSource, image_count: int = 1
) -> tuple[onnx.ModelProto, InferenceBackend, dict[str, Any]]:
    """Write `reference` to `target` in float32. Return the graph, its backend for `image_count` images, and its errors.

    The batch size is dynamic unless a module freezes it by calling `len(x)`.
    """
    assert target.card
    try:
        graph = trace_detector(reference.network, len(target.card.classes))
        write_graph(graph, target)
        exported, _ = load_backend(target, "float32", image_count)
        metadata = {**_verify_outputs(reference, exported, batch_size=1), "any_batch": True}
    except SkyablateError as error:
        raise SkyablateError(f"{_describe_fault(reference.network, target.format)} {error}") from None
    try:
        _verify_outputs(reference, exported, batch_size=2)
    except SkyablateError:
        metadata["any_batch"] = False
        for value in (*graph.graph.input, *graph.graph.output):
            value.type.tensor_type.shape.dim[0].dim_value = 1
        write_graph(graph, target)
    return graph, exported, metadata


def _describe_fault(network: Detector, export_format: str) -> str:
    """Return a sentence that names the module whose export fails, and the user's part that contains it, if any."""
    pixels = _make_verification_images(network.stride, batch_size=1)
    images = make_example_input(network.stride), to_network_input(torch.from_numpy(pixels))
    # `decode` is not a `forward`, so it is the only step that the search does not cover.
    failing_modules = find_failing_modules(network, images, export_format)
    if not failing_modules:
        assigner = _describe_module("assigner", network.assigner)
        return f"Cannot export the network, although each layer exports on its own. Check `decode` of {assigner}."
    innermost, *parents = failing_modules
    custom_parents = [item for item in parents if not type(item[1]).__module__.startswith(("skyablate.", "torch."))]
    return f"Cannot export {' inside '.join(_describe_module(*item) for item in (innermost, *custom_parents[-1:]))}."


def _describe_module(path: str, module: torch.nn.Module) -> str:
    return f"the module {path} ({type(module).__module__}.{type(module).__qualname__})"


def _make_verification_images(stride: int, batch_size: int) -> Pixels:
    """Return uint8 images (batch_size, height, width, 3) of random blocks, at a size other than the traced one."""
    blocks = np.random.default_rng(0).integers(64, 192, (batch_size, 7 * stride // 8, 5 * stride // 8, 3), np.uint8)
    return blocks.repeat(8, axis=1).repeat(8, axis=2)


def _verify_outputs(reference: InferenceBackend, exported: InferenceBackend, batch_size: int) -> dict[str, Any]:
    """Return the maximum score and box errors at an input size other than the traced one, or raise if too large."""
    images = list(_make_verification_images(reference.stride, batch_size))
    boxes, scores = reference.forward(reference.prepare_input(images))
    sizes = np.maximum((boxes[..., 2:] - boxes[..., :2]).max(axis=-1, keepdims=True), 1)
    try:
        actual_boxes, actual_scores = exported.forward(exported.prepare_input(images))
        score_error, box_error = np.abs(actual_scores - scores).max(), (np.abs(actual_boxes - boxes) / sizes).max()
    except Exception as error:  # ONNX Runtime's errors have no common base class
        reason = f"it fails ({' '.join(str(error).split())[-300:]})"
    else:
        if score_error <= MAX_SCORE_ERROR * scores.max() + SIGMOID_ERROR and box_error <= MAX_BOX_ERROR:
            return {"score_error": float(score_error), "box_error": float(box_error)}
        reason = f"its scores differ by {score_error:.2g} and its boxes by {box_error:.2g} of their size"
    raise SkyablateError(
        f"The export was not written: at an input size other than the traced one, {reason}. "
        "The module probably converts a size to a Python number, branches on a size, or uses adaptive pooling."
    )
