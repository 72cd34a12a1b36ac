"""The selection of quantized layers. `test_export.py` tests the accuracy of trained models."""

import numpy as np
import pytest
import torch

from skyablate.inference.backends.torch import TorchBackend
from skyablate.inference.export.graph import trace_detector
from skyablate.inference.export.quantization import Quantizer, write_int8
from skyablate.inference.export.verify import make_export_target
from skyablate.inference.loading import ModelSource, load_backend
from skyablate.nn.layers import ConvNorm
from skyablate.utils.progress import Reporter
from support import build_test_detector, calibrate_batch_norms, compose_settings

pytestmark = pytest.mark.slow

TINY_MODEL = ("model=yolov4_tiny", "activation=relu", "budget.narrow=0.125")
IMAGES = list(np.random.default_rng(0).integers(256, size=(4, 1, 64, 64, 3), dtype=np.uint8))


@pytest.fixture
def reference():
    return TorchBackend(
        calibrate_batch_norms(build_test_detector(*TINY_MODEL, classes=1)), compose_settings(*TINY_MODEL).scoring
    )


@pytest.fixture
def target(tmp_path):
    return make_export_target(
        ModelSource("run", tmp_path, compose_settings(*TINY_MODEL)), ("car",), 32, "onnx", tmp_path, int8=True
    )


def test_write_int8_keeps_sensitive_leading_layers_in_float(reference, target):
    first, second, *_ = (module.conv for module in reference.network.modules() if isinstance(module, ConvNorm))
    # The function is unchanged, but one channel's range now leaves no quantization levels for the others.
    first.weight[0] *= 1000
    first.bias[0] *= 1000
    second.weight[:, 0] /= 1000
    metadata = write_int8(trace_detector(reference.network, 1), reference, IMAGES, target, Reporter())
    assert metadata["first_in_float"] >= 2
    backends = reference, load_backend(target, "auto")[0]
    expected, actual = (backend.forward(backend.to_input(IMAGES[0]))[1] for backend in backends)
    assert np.corrcoef(expected.ravel(), actual.ravel())[0, 1] > 0.95


def test_quantizer_uses_per_channel_depthwise_scales_and_keeps_the_head_in_float(reference, target):
    _, second, *_ = (module for module in reference.network.modules() if isinstance(module, ConvNorm))
    channel_count = second.conv.out_channels
    second.norm = torch.nn.Conv2d(channel_count, channel_count, 3, padding=1, groups=channel_count).requires_grad_(
        False
    )
    graph = Quantizer(trace_detector(reference.network, 1), target, IMAGES, Reporter()).quantize_graph(0, 8).graph
    producers = {node.output[0]: node for node in graph.node}
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    (depthwise,) = (node for node in convolutions if "/norm/" in node.name)
    assert shapes[producers[depthwise.input[1]].input[1]] == [channel_count]
    float_layer_names = [node.name for node in convolutions if node.input[1] in shapes]
    assert sorted(float_layer_names) == ["/network/head/p4/Conv", "/network/head/p5/Conv"]
