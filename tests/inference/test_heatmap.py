import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from skyablate.config.groups import list_groups
from skyablate.errors import SkyablateError
from skyablate.inference.activation_maps import compute_activation_map
from skyablate.inference.loading import ModelSource
from skyablate.models.detector import Detector
from skyablate.report.model_labels import label_models
from skyablate.report.plots.heatmap import overlay_map
from skyablate.runs.result import FORMAT_VERSION
from skyablate.runs.run_directory import RunDirectory
from skyablate.structures import Predictions
from skyablate.studies.manifest import Manifest
from support import build_test_detector, calibrate_batch_norms, compose_settings

NOISE = np.random.default_rng(0).integers(256, size=(50, 90, 3), dtype=np.uint8)


class ColorHead(nn.Module):
    """The logit of class k in a cell is 20 x channel k - 18."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(20.0))

    def forward(self, features):
        logits = (self.gain * features - 18).flatten(2).transpose(1, 2)
        return Predictions(logits, None, logits, (features.shape[2:],))


def build_color_detector():
    return Detector(nn.AvgPool2d(4), nn.ReLU(inplace=True), nn.Identity(), ColorHead(), nn.Identity(), 32)


@pytest.mark.parametrize("method", ["layercam", "gradcam"])
@pytest.mark.parametrize("seed", range(4))
def test_activation_map_is_centered_on_the_object_of_its_class_despite_padding(method, seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(66, 90, 2)
    image, corners = np.zeros((height, width, 3), np.uint8), rng.integers(14, 24, (2, 2)) + np.array([[0], [24]])
    corners -= (corners + -np.array([height, width]) % 32 // 2) % 4  # on the grid of the padded input
    for label, (y, x) in enumerate(corners):
        image[y : y + 8, x : x + 8, label] = 255
    for label, corner in enumerate(corners):
        activation_map = compute_activation_map(build_color_detector(), image, "backbone", [label], method)
        assert activation_map.shape == (height, width)
        rows, columns = np.nonzero(activation_map > 0.6 * activation_map.max())
        assert [rows.mean(), columns.mean()] == pytest.approx(corner + 3.5, abs=0.01)


def test_activation_map_matches_a_hand_calculation():
    image = np.zeros((32, 32, 3), np.uint8)
    image[8:16, 8:16, 0] = 255
    gradient = 20 / (1 + np.exp(-2))  # the gain times the score, in 4 of 64 cells
    for method, expected in {"layercam": gradient, "gradcam": gradient * 4 / 64}.items():
        activation_map = compute_activation_map(build_color_detector(), image, None, [0], method)
        assert activation_map.max() == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("preset", [name for name in list_groups()["model"] if name.endswith(("n", "cspbia_yolo"))])
def test_activation_map_supports_every_head(preset):
    overrides = ["backbone.pretrained=false"] if preset.startswith("sky_") else []
    detector = calibrate_batch_norms(build_test_detector(f"model={preset}", *overrides)).requires_grad_(False)
    for layer in (None, "backbone"):
        activation_map = compute_activation_map(detector, NOISE, layer)
        assert activation_map.shape == (50, 90) and 0 <= activation_map.min() < activation_map.max() < np.inf


@pytest.mark.parametrize(("layer", "message"), [("nek", "Did you mean 'neck'"), ("head", "outputs no feature map")])
def test_activation_map_rejects_an_unusable_layer(layer, message):
    with pytest.raises(SkyablateError, match=message):
        compute_activation_map(build_color_detector(), NOISE, layer)


def test_overlay_map_stretches_the_map_over_the_image():
    activation_map = np.zeros((10, 20), np.float32)
    activation_map[2, 15] = 0.003
    red, _, blue = overlay_map(np.zeros((50, 100, 3), np.uint8), activation_map).transpose(2, 0, 1)
    assert np.argwhere((red > 50) & (blue < 3)).mean(axis=0).tolist() == [12, 77]


def write_run(store, name, *overrides):
    run, settings = RunDirectory(store / name), compose_settings(*overrides)
    run.path.mkdir(parents=True)
    run.write_settings(settings)
    return ModelSource("run", run.path, settings)


def test_label_models_uses_row_names_then_differences_then_paths(tmp_path):
    base, seed, neck = (
        write_run(tmp_path, "a"),
        write_run(tmp_path, "b", "seed=1"),
        write_run(tmp_path, "c", "neck=fpn"),
    )
    files = [ModelSource("yolov5", tmp_path / name / "weights/best.pt", base.settings) for name in ("exp", "exp2")]

    def write_manifest(name):
        study = {"name": name, "rows": [{"name": "Baseline"}, {"name": "Ours", "overrides": ["neck=fpn"]}]}
        rows = {"Baseline": {"recipe": "", "runs": {0: "a", 1: "b"}}, "Ours": {"recipe": "", "runs": {0: "c"}}}
        values = {"format_version": FORMAT_VERSION, "key": name, "study": study, "departures": [], "rows": rows}
        (tmp_path / "studies" / f"{name}-demo-123456.json").write_text(Manifest.from_dict(values).model_dump_json())

    (tmp_path / "studies").mkdir()
    (tmp_path / "studies" / "damaged-demo-123456.json").write_text("{")
    write_manifest("sweep-neck-abcdef")
    assert label_models([base, neck, *files]) == ["yolov5s", "yolov5s neck=fpn", "best.pt (exp)", "best.pt (exp2)"]
    write_manifest("necks")
    assert label_models([neck, base, seed]) == ["Ours", "Baseline seed=0", "Baseline seed=1"]


@pytest.mark.slow
def test_heatmap_writes_a_whole_figure_or_nothing(skyablate, finished_run, tmp_path):
    Image.fromarray(NOISE).save(image := tmp_path / "a.png")
    copy = shutil.copytree(finished_run.path, tmp_path / "copy")
    command = ("heatmap", finished_run.path, copy, "--image", image, "--out", tmp_path)
    (tmp_path / "heatmap.pdf").write_text("mine")
    assert "not an output of `heatmap`" in skyablate(*command).err
    (tmp_path / "heatmap.pdf").unlink()

    result = skyablate(*command, "--image", image, "resolution=256", "--label", "$x^$", "--label", "B", "--class", "0")
    assert result.status == 0, result.err
    record = json.loads((tmp_path / "heatmap.json").read_text())
    assert [column["label"] for column in record["columns"]] == ["$x^$", "B"] and len(record["images"]) == 2
    assert Image.open(tmp_path / "heatmap.png").width == 2800
    contents = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    assert contents[tmp_path / "heatmap.pdf"].startswith(b"%PDF") and image in contents

    result = skyablate(*command, "--layer", "nek")
    assert result.status == 2 and "There is no layer 'nek'" in result.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path != copy} == contents
