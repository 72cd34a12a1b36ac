"""The error for a part that cannot be exported."""

import pytest
import torch
from torch import nn

from skyablate.errors import SkyablateError
from skyablate.inference.backends.torch import TorchBackend
from skyablate.inference.export.verify import export_and_verify_onnx, make_export_target
from skyablate.inference.loading import ModelSource
from support import build_test_detector, calibrate_batch_norms, compose_settings

pytestmark = pytest.mark.slow

SMALL_MODEL = ("budget.narrow=0.125", "device=cpu", "levels=p3_p4", "block=conv")


class CustomPart(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class PoolingGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = nn.AdaptiveAvgPool2d((None, 1))

    def forward(self, x):
        return x * self.pool(x).sigmoid()


@pytest.mark.parametrize(
    ("export_format", "part", "expected_texts"),
    [
        ("onnx", CustomPart(lambda x: torch.fft.fft(x).real), ["backbone.outputs.p3 (", "CustomPart)", "aten::fft"]),
        ("onnx", CustomPart(lambda x: x * int(x.shape[3])), ["backbone.outputs.p3 (", "CustomPart)", "scores differ"]),
        ("onnx", PoolingGate(), ["backbone.outputs.p3", "PoolingGate)"]),
        ("openvino", CustomPart(lambda x: x + torch.ones(int(x.shape[3]))), ["backbone.outputs.p3 (", "CustomPart)"]),
    ],
    ids=["unsupported_operator", "frozen_size", "torch_layer_in_a_custom_part", "openvino"],
)
def test_export_error_names_the_module_and_prints_no_graph(export_format, part, expected_texts, tmp_path, capfd):
    settings, detector = compose_settings(*SMALL_MODEL), build_test_detector(*SMALL_MODEL, classes=1)
    calibrate_batch_norms(detector).backbone.outputs.p3 = part
    source = ModelSource("run", tmp_path, settings)
    target = make_export_target(source, ("car",), detector.stride, export_format, tmp_path)
    with pytest.raises(SkyablateError) as error:
        export_and_verify_onnx(TorchBackend(detector, settings.scoring), target)
    assert [text for text in expected_texts if text not in str(error.value)] == []
    assert len(str(error.value)) < 700
    assert capfd.readouterr() == ("", "")
