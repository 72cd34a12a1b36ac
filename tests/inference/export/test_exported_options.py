"""Every option in `conf/` that affects the network, in each runtime, at an input size other than the traced one."""

import copy
from itertools import count

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from skyablate.config.groups import NETWORK_GROUPS, find_options
from skyablate.errors import SkyablateError
from skyablate.inference.backends.torch import TorchBackend
from skyablate.inference.export.graph import trace_detector, write_graph
from skyablate.inference.export.verify import export_and_verify_onnx, make_export_target
from skyablate.inference.loading import ModelSource, load_backend
from skyablate.inference.model_card import EXPORT_SUFFIXES
from skyablate.inference.predictor import accelerate_backend
from support import build_test_detector, calibrate_batch_norms, compose_settings

pytestmark = pytest.mark.slow

SMALL_MODEL = ("budget.narrow=0.125", "device=cpu")
CLASSES = ("car", "bus", "van")
# The `neck` options cover every `fusion` and `refine` option.
GROUPS = [group for group in (*sorted(NETWORK_GROUPS), "assigner") if group not in ("scale", "fusion", "refine")]
# The options of later groups that an option requires.
REQUIRED_OPTIONS = {
    "backbone=timm": ("levels=p2_p4", "placement=backbone_outputs"),
    "backbone=mobilenet": ("levels=p3_p4", "placement=neck_outputs"),
    "head=dfl": ("assigner=nearest",),
    "head=dfl_light": ("assigner=task_aligned",),
    "head=nms_free": ("assigner=task_aligned",),
}


def generate_covering_overrides():
    options = {group: [f"{group}={option}" for option in find_options()[group]] for group in GROUPS}
    options["attention"].remove("attention=none")  # a placement would have no effect
    options["levels"] = [option for option in options["levels"] if not option.endswith("_p4")]
    uncovered = {option for group_options in options.values() for option in group_options}
    for iteration in count():
        selected = {}
        for group, group_options in options.items():
            candidate = min(uncovered.intersection(group_options), default=group_options[iteration % 2])
            option = selected.setdefault(group, candidate)
            selected |= {required.partition("=")[0]: required for required in REQUIRED_OPTIONS.get(option, ())}
        yield tuple(selected.values())
        if not (uncovered := uncovered - set(selected.values())):
            return


@pytest.mark.parametrize("overrides", list(generate_covering_overrides()), ids=" ".join)
def test_export_matches_torch_for_every_option(overrides, tmp_path):
    settings, detector = (
        compose_settings(*overrides, *SMALL_MODEL),
        build_test_detector(*overrides, *SMALL_MODEL, classes=3),
    )
    pixels = np.random.default_rng(0).integers(256, size=(2, 5 * detector.stride, 2 * detector.stride, 3), dtype="u1")
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        predictions = calibrate_batch_norms(detector, images)(images)
    boxes, scores = detector.assigner.decode(predictions).numpy(), predictions.compute_scores().numpy()
    # A deep untrained network amplifies rounding errors. Their size is torch's own error against float64.
    with torch.no_grad():
        precise_detector = copy.deepcopy(detector).double()
        precise_predictions = precise_detector(images.double())
    score_error = np.abs(precise_predictions.compute_scores().numpy() - scores).max()
    box_error = np.abs(precise_detector.assigner.decode(precise_predictions).numpy() - boxes).max()
    assert score_error < 1e-3
    assert not np.allclose(scores[0], scores[1], rtol=0.01, atol=0)

    graph = trace_detector(TorchBackend(detector, settings.scoring).network, len(CLASSES))
    assert {node.domain for node in graph.graph.node} == {""}
    source = ModelSource("run", tmp_path, settings)
    for export_format in EXPORT_SUFFIXES:
        target = make_export_target(source, CLASSES, detector.stride, export_format, tmp_path)
        write_graph(graph, target)
        backend, _ = load_backend(target, "float32")
        exported_boxes, exported_scores = backend.forward(backend.to_input(pixels))
        np.testing.assert_allclose(exported_scores, scores, rtol=1e-3, atol=1e-6 + 5 * score_error)
        np.testing.assert_allclose(exported_boxes, boxes, atol=0.1 + 5 * box_error, rtol=1e-3)


class LevelwiseFunction(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, pyramid):
        return {level: self.function(x) for level, x in pyramid.items()}


def export_with_refine(function, directory):
    detector, settings = (
        calibrate_batch_norms(build_test_detector(*SMALL_MODEL, classes=3)),
        compose_settings(*SMALL_MODEL),
    )
    detector.refine = LevelwiseFunction(function)
    target = make_export_target(ModelSource("run", directory, settings), CLASSES, detector.stride, "onnx", directory)
    return export_and_verify_onnx(TorchBackend(detector, settings.scoring), target)[2], target.path


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * int(x.shape[3]), "scores differ by"),
        (lambda x: x + torch.ones(int(x.shape[3])), "it fails"),
        (lambda x: torch.fft.fft(x).real, "cannot be expressed in ONNX"),
    ],
)
def test_export_rejects_an_untraceable_module(function, message, tmp_path):
    with pytest.raises(SkyablateError, match=message):
        export_with_refine(function, tmp_path)


def test_export_records_a_frozen_batch_size(tmp_path):
    metadata, path = export_with_refine(lambda x: x.reshape(len(x), *x.shape[1:]), tmp_path)
    assert not metadata["any_batch"]
    assert onnx.load(path).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1


def test_accelerate_backend_needs_many_images_and_only_built_in_modules(tmp_path):
    settings = compose_settings(*SMALL_MODEL, "scoring.min_confidence=0")
    torch_backend = TorchBackend(calibrate_batch_norms(build_test_detector(*SMALL_MODEL, classes=3)), settings.scoring)
    source = ModelSource("run", tmp_path, settings)
    assert accelerate_backend(torch_backend, source, CLASSES, image_count=5) is torch_backend
    onnx_backend = accelerate_backend(torch_backend, source, CLASSES, image_count=500)
    assert onnx_backend.runtime == "ONNX Runtime"
    image = np.random.default_rng(0).integers(256, size=(70, 90, 3), dtype=np.uint8)
    (actual,), (expected,) = (backend([image], [(90, 70)]) for backend in (onnx_backend, torch_backend))
    np.testing.assert_allclose(actual.boxes[:5], expected.boxes[:5], atol=0.01)

    torch_backend.network.refine = LevelwiseFunction(lambda x: x if x.max() < 1000 else -x)
    assert accelerate_backend(torch_backend, source, CLASSES, image_count=500) is torch_backend
