import shutil
import sys
import types
from pathlib import PureWindowsPath

import numpy as np
import pytest
import torch
from torch import nn

from skyablate.errors import SkyablateError
from skyablate.evaluation.profiling import count_parameters
from skyablate.models.checkpoints.yolov5 import UPSTREAM_LAYERS
from skyablate.models.weights import read_weights, save_weights, transfer_weights
from support import build_test_detector


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "w.safetensors"
    source = build_test_detector("seed=5")
    source.assigner.anchors.mul_(3)
    save_weights(source, list("abcdefghij"), path)
    return source, read_weights(path)


def test_transfer_weights_loads_every_tensor_after_attention_is_inserted(saved_model):
    source, weights = saved_model
    target = build_test_detector("attention=cbam")
    report = transfer_weights(weights, target)
    for name, parameter in source.named_parameters():
        assert torch.equal(target.get_parameter(name), parameter), name
    assert report.loaded == {part: count_parameters(getattr(source, part)) for part in ("backbone", "neck", "head")}
    assert report.fresh == {"backbone": count_parameters(target.backbone.outputs), "neck": 0, "head": 0}
    assert report.unused == {}


def test_transfer_weights_loads_anchors_only_with_the_head(saved_model):
    source, weights = saved_model
    same_head, other_head = build_test_detector(), build_test_detector(classes=3)
    for target in (same_head, other_head):
        transfer_weights(weights, target)
    assert torch.equal(same_head.assigner.anchors, source.assigner.anchors)
    assert torch.equal(3 * other_head.assigner.anchors, source.assigner.anchors)


def test_transfer_weights_reports_head_with_other_class_count_as_fresh(saved_model):
    target = build_test_detector(classes=3)
    report = transfer_weights(saved_model[1], target)
    assert (report.loaded["head"], report.fresh["head"]) == (0, count_parameters(target.head))
    assert report.unused == {"head": count_parameters(saved_model[0].head)}


def test_transfer_weights_rejects_file_with_few_matching_parameters(saved_model):
    with pytest.raises(SkyablateError, match=r"w\.safetensors matches only"):
        transfer_weights(saved_model[1], build_test_detector("model=yolov5n"))


@pytest.fixture
def upstream_model(monkeypatch):
    """Return a model whose classes are pickled under YOLOv5's module name, with one batch norm and the anchors."""
    module = types.ModuleType("models.yolo")
    monkeypatch.setitem(sys.modules, "models", types.ModuleType("models"))
    monkeypatch.setitem(sys.modules, "models.yolo", module)
    for name in ("Model", "Concat", "Conv", "C3", "SPPF", "Detect"):
        setattr(module, name, type(name, (nn.Module,), {"__module__": "models.yolo"}))
    model = module.Model()
    model.model = nn.Sequential(*(getattr(module, UPSTREAM_LAYERS.get(index, ["Concat"])[0])() for index in range(25)))
    model.model[0].bn = nn.BatchNorm2d(4).half()
    model.model[24].register_buffer("anchors", torch.ones(3, 3, 2))
    model.names = {0: "car", 1: "行人"}
    return model


def test_read_weights_accepts_checkpoint_with_paths_and_numpy_values(upstream_model, tmp_path):
    extras = {"best_fitness": np.array([0.3]), "opt": {"a": PureWindowsPath("C:/x"), "b": tmp_path, "c": np.float64(1)}}
    torch.save({"model": None, "ema": upstream_model, **extras}, tmp_path / "best.pt")
    weights = read_weights(tmp_path / "best.pt")
    assert weights.classes == ("car", "行人")
    assert weights.tensors["backbone.stem.norm.weight"].dtype == torch.float32
    assert weights.tensors["assigner.anchors"][:, 0, 0].tolist() == [8, 16, 32]


def test_read_weights_rejects_checkpoint_of_another_architecture(upstream_model, tmp_path):
    upstream_model.model[9] = upstream_model.model[8]
    torch.save({"model": upstream_model}, tmp_path / "r5.pt")
    with pytest.raises(SkyablateError, match="layer 9 is C3, expected SPPF"):
        read_weights(tmp_path / "r5.pt")


class PickledCall:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("is_allowed_module", [False, True])
def test_read_weights_never_runs_pickled_code(tmp_path, is_allowed_module):
    marker_path = tmp_path / "marker.npy"
    call = (np.save, str(marker_path), [1]) if is_allowed_module else (shutil.copy, __file__, str(marker_path))
    torch.save({"model": PickledCall(*call)}, tmp_path / "bad.pt")
    with pytest.raises(SkyablateError, match=r"bad\.pt"):
        read_weights(tmp_path / "bad.pt")
    assert not marker_path.exists()


@pytest.mark.parametrize("name", ["notes.pt", "notes.safetensors"])
def test_read_weights_names_file_with_invalid_format(tmp_path, name):
    (tmp_path / name).write_text("not weights")
    with pytest.raises(SkyablateError, match=name):
        read_weights(tmp_path / name)
