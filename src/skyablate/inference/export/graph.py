"""Tracing a detector to an ONNX graph with dynamic input sizes, and writing the graph as an exported model."""

import io
import re
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from textwrap import shorten
from typing import Any
from unittest.mock import patch

import onnx
import torch
from torch import Tensor, nn

from skyablate.errors import SkyablateError, format_error
from skyablate.inference.backends.base import INPUT_NAME, OUTPUT_NAMES
from skyablate.inference.backends.openvino import import_openvino
from skyablate.inference.loading import ModelSource
from skyablate.inference.model_card import RT_INFO_SECTION
from skyablate.models.detector import Detector
from skyablate.utils.files import atomic_directory, atomic_write

OPSET = 17
MAX_REASON_LENGTH = 300  # characters of a library's error message


class _DecodingWrapper(nn.Module):
    """Returns boxes and scores separately: in one tensor, the INT8 range of the boxes would round every score to 0."""

    def __init__(self, network: Detector) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        predictions = self.network(images)
        return self.network.assigner.decode(predictions), predictions.compute_scores()


def trace_module(module: nn.Module, examples: Sequence[Tensor], **export_arguments: Any) -> bytes:
    """Return the serialized ONNX graph of `module(*examples)`. `export_arguments` go to `torch.onnx.export`."""
    file: Any = io.BytesIO()
    # After an error, the exporter prints the whole graph from C++, and has no argument that disables that.
    with warnings.catch_warnings(action="ignore"), patch.object(torch._C, "_jit_onnx_log"):
        # The exporter that is based on torch.export (`dynamo`) is many times slower.
        torch.onnx.export(module, tuple(examples), file, dynamo=False, opset_version=OPSET, **export_arguments)
    return file.getvalue()


def make_example_input(stride: int) -> Tensor:
    """Return the image batch (1, 3, height, width) with which a detector whose largest stride is `stride` is traced."""
    return torch.zeros(1, 3, 3 * stride, 4 * stride)


def trace_detector(network: Detector, num_classes: int) -> onnx.ModelProto:
    """Trace the frozen CPU `network`. Tracing freezes Python control flow, so the result must be verified."""
    output_axes = {name: {0: "batch", 1: "priors"} for name in OUTPUT_NAMES}
    try:
        content = trace_module(
            _DecodingWrapper(network).eval(),
            [make_example_input(network.stride)],
            input_names=[INPUT_NAME],
            output_names=list(OUTPUT_NAMES),
            dynamic_axes={INPUT_NAME: {0: "batch", 2: "height", 3: "width"}, **output_axes},
        )
    except Exception as error:  # a user's module can raise anything when its sizes become tensors
        # Omit the exporter's dump of the failing node, its request for a report, and a location in this file.
        reason = re.split(rf" \[Caused by| Please feel free| \({re.escape(__file__)}", format_error(error))[0]
        raise SkyablateError(f"The model cannot be expressed in ONNX. {shorten(reason, MAX_REASON_LENGTH)}") from None
    graph = onnx.load_from_string(content)
    for output, size in zip(graph.graph.output, (4, num_classes), strict=True):
        output.type.tensor_type.shape.dim[2].dim_value = size
    return graph


def write_graph(graph: onnx.ModelProto, target: ModelSource) -> None:
    """Write `graph` with `target.card` to `target.path`, in `target.format`."""
    assert target.card
    if target.format == "onnx":
        onnx.helper.set_model_props(graph, target.card.to_metadata())
        onnx.save(graph, target.path)
        return
    ov = import_openvino()
    try:
        model = ov.convert_model(io.BytesIO(graph.SerializeToString()))
    except Exception as error:  # the errors of OpenVINO's frontends have no common base class
        reason = shorten(str(error).rpartition("Summary:")[2], MAX_REASON_LENGTH)
        raise SkyablateError(f"OpenVINO cannot convert the model. {reason}") from None
    for key, text in target.card.to_metadata().items():
        model.set_rt_info(text, [RT_INFO_SECTION, key])
    # A runtime may still have the previous weights memory-mapped.
    target.path.with_suffix(".bin").unlink(missing_ok=True)
    ov.save_model(model, target.path, compress_to_fp16=False)


def copy_model_files(source: ModelSource, output_path: Path) -> list[Path]:
    """Copy an exported model to `output_path` and return its files. Either all of them are replaced, or none."""
    if source.format == "onnx":
        with atomic_write(output_path) as temporary_path:
            shutil.copyfile(source.path, temporary_path)
        return [output_path]
    with atomic_directory(output_path.parent) as directory:
        for suffix in (output_path.suffix, ".bin"):
            with atomic_write(directory / output_path.with_suffix(suffix).name) as temporary_path:
                shutil.copyfile(source.path.with_suffix(suffix.lower()), temporary_path)
    return [output_path, output_path.with_suffix(".bin")]
