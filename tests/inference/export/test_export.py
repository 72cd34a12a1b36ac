"""`skyablate export`, and the use of exported files by the other commands."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import skyablate as api
from skyablate.data.images import MAX_PIXELS
from skyablate.errors import SkyablateError
from skyablate.inference import model_card
from skyablate.inference.backends.onnxruntime import import_onnxruntime
from skyablate.inference.backends.torch import load_detector
from skyablate.models.weights import save_weights
from skyablate.runs.job import read_split
from skyablate.runs.run_directory import RunDirectory
from skyablate.runs.store import list_runs
from support import compose_settings

pytestmark = pytest.mark.slow

PAPER_MODELS = ("lsa_yolo", "msa_yolo", "high_altitude", "cspbia_yolo")
VAL_SIZE_OVERRIDE = "data.scenes.val=24"
SPECIAL_CLASS_NAMES = ['<a & "b">', "行人"]


def run_export(skyablate, run, output_path, *arguments):
    result = skyablate("export", run, "--out", output_path, "--json", *arguments)
    assert result.status == 0, result.err
    return json.loads(result.out)


@pytest.fixture(scope="module")
def customized_run(finished_run, tmp_path_factory):
    """A copy of `finished_run` with preprocess=detail_boost and class names that need escaping."""
    run = RunDirectory(shutil.copytree(finished_run.path, tmp_path_factory.mktemp("store") / finished_run.id))
    updates = {"preprocess": compose_settings("preprocess=detail_boost").preprocess, "store": str(run.path.parent)}
    run.config.write_text(run.read_settings().model_copy(update=updates).to_yaml())
    detector, classes = load_detector(finished_run)
    save_weights(detector, (*SPECIAL_CLASS_NAMES, *classes[len(SPECIAL_CLASS_NAMES) :]), run.weights)
    return run


@pytest.fixture(scope="module")
def export_paths(skyablate, customized_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("导出 (1)")
    run_export(skyablate, customized_run.path, directory / "a.onnx", "--no-score")
    scoring_arguments = "--match", "order", "data.scenes.val=1"
    run_export(skyablate, customized_run.path, directory / "b", "--format", "openvino", *scoring_arguments)
    return {"onnx": directory / "a.onnx", "openvino": directory / "b"}


@pytest.mark.parametrize("name", ["float.onnx", "float.xml"])
def test_export_in_float_matches_the_map_of_the_run(skyablate, trained_run, tmp_path, name):
    metadata = run_export(skyablate, trained_run, tmp_path / name)
    logged = json.loads((trained_run / "result.json").read_text())["map50"]
    assert metadata["rows"][0]["map50"] == pytest.approx(logged, abs=1e-6)
    assert metadata["score_error"] < 1e-4
    assert metadata["any_batch"]
    eval_result = json.loads(skyablate("eval", tmp_path / name, "--json").out)
    assert eval_result["map50"] == pytest.approx(logged, abs=0.001)
    assert metadata["map50_difference"] == pytest.approx(eval_result["map50"] - logged, abs=1e-6)


@pytest.mark.parametrize("name", ["int8.onnx", "int8.xml"])
def test_export_in_int8_keeps_accuracy_and_reports_the_difference(skyablate, trained_run, tmp_path, name):
    metadata = run_export(skyablate, trained_run, tmp_path / name, "--int8", VAL_SIZE_OVERRIDE, "data.scenes.train=8")
    source, int8, *_ = metadata["rows"]
    assert (int8["precision"], metadata["calibration_images"]) == ("int8", 8)
    assert metadata["map50_difference"] == int8["map50"] - source["map50"]
    assert 0 < abs(metadata["map50_difference"]) < 0.02  # the noise on so few images is about 0.01

    image = read_split(RunDirectory(trained_run).read_settings(), "val").records[0].image.path
    expected, actual = (
        api.load(path, "precision=float32", confidence=0.01)(image) for path in (trained_run, tmp_path / name)
    )
    assert len(set(actual.scores[:50])) > 40
    np.testing.assert_allclose(actual.scores[:50], expected.scores[:50], atol=0.05)


@pytest.mark.skipif("SKYABLATE_TEST_PAPERS" not in os.environ, reason="trains for minutes")
@pytest.mark.parametrize("model", PAPER_MODELS)
def test_export_keeps_the_accuracy_of_the_paper_models(skyablate, tmp_path, model):
    assert skyablate("train", f"model={model}", f"store={tmp_path}").status == 0
    (run,) = list_runs(tmp_path)
    for name in ("model.onnx", "model.xml"):
        assert abs(run_export(skyablate, run.path, tmp_path / name)["map50_difference"]) <= 0.002
        assert run_export(skyablate, run.path, tmp_path / name, "--int8")["map50_difference"] >= -0.01


@pytest.mark.parametrize("export_format", ["onnx", "openvino"])
def test_export_stores_classes_resolution_and_preprocess(
    customized_run, export_paths, export_format, tmp_path, monkeypatch
):
    monkeypatch.setenv("SKYABLATE_CACHE", str(tmp_path))
    image = np.random.default_rng(0).integers(100, 156, size=(90, 50, 3), dtype=np.uint8)
    run, export = (
        api.load(path, "precision=float32", confidence=0) for path in (customized_run.path, export_paths[export_format])
    )
    assert export.classes == run.classes
    assert set(SPECIAL_CLASS_NAMES) <= set(export.classes)
    assert export.preprocessor.preprocess is not None
    np.testing.assert_array_equal(export.preprocessor(image), run.preprocessor(image))
    np.testing.assert_allclose(export(image).scores[:20], run(image).scores[:20], rtol=1e-4)


def test_export_runs_in_plain_onnx_runtime_and_contains_no_local_path(customized_run, export_paths):
    session = import_onnxruntime().InferenceSession(export_paths["onnx"])
    card = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    assert (card["longer_side"], card["stride"], card["padding_grey"]) == (96, 32, 114)
    assert card["preprocess"]["sigmas"] == customized_run.read_settings().preprocess["sigmas"]
    boxes, scores = session.run(["boxes", "scores"], {"images": np.zeros((2, 3, 64, 32), np.float32)})
    prior_count = 3 * (8 * 4 + 4 * 2 + 2 * 1)
    assert (boxes.shape, scores.shape) == ((2, prior_count, 4), (2, prior_count, len(card["classes"])))
    assert os.fsencode(customized_run.path.parent) not in export_paths["onnx"].read_bytes()


def test_predict_with_an_export_imports_no_torch_and_disables_telemetry(export_paths, tmp_path):
    Image.new("RGB", (64, 48)).save(tmp_path / "a.png")
    code = (
        "import os, sys\n"
        "from skyablate.cli.main import app\n"
        "sys.addaudithook(lambda event, _: event in ('socket.connect', 'socket.getaddrinfo') and os._exit(9))\n"
        "for model in sys.argv[1:]:\n"
        "    app(['predict', model, 'a.png', '--out', 'out', '--no-draw'], standalone_mode=False)\n"
        "import openvino_telemetry\n"
        "assert openvino_telemetry.Telemetry.opted_out_by_env() and 'torch' not in sys.modules"
    )
    (home := tmp_path / "home").mkdir()
    environment = {key: value for key, value in os.environ.items() if "TELEMETRY" not in key} | {"HOME": str(home)}
    subprocess.run([sys.executable, "-c", code, *export_paths.values()], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "out/detections.json").is_file()
    assert not [path for path in home.rglob("*") if path.is_file()], "a telemetry identifier was stored"


def copy_with_settings(source, target, updates):
    graph = onnx.load(source)
    metadata = {item.key: item.value for item in graph.metadata_props}
    onnx.helper.set_model_props(graph, {**metadata, "settings": json.dumps(json.loads(metadata["settings"]) | updates)})
    onnx.save(graph, target)
    return target


class MkdirPayload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_predict_rejects_a_model_that_contains_code(skyablate, export_paths, tmp_path):
    marker_path = tmp_path / "marker"
    call = {"_target_": "os.mkdir", "_args_": [str(marker_path)]}
    nested = {"_target_": "skyablate.data.detail_boost.DetailBoost", "sigmas": call, "weights": [1]}
    torch.save({"model": MkdirPayload(marker_path)}, tmp_path / "bad.pt")
    for index, preprocess in enumerate([call, nested]):
        copy_with_settings(export_paths["onnx"], tmp_path / f"bad{index}.onnx", {"preprocess": preprocess})
    Image.new("RGB", (64, 48)).save(tmp_path / "a.png")
    for name in ("bad.pt", "bad0.onnx", "bad1.onnx"):
        result = skyablate("predict", tmp_path / name, tmp_path / "a.png", "--out", tmp_path / "out")
        assert result.status == 2
        assert name in result.err
    assert not marker_path.exists()


def test_load_rejects_corrupt_files_and_files_without_a_card(export_paths, tmp_path):
    (tmp_path / "truncated.onnx").write_bytes(export_paths["onnx"].read_bytes()[:5000])
    graph = onnx.load(export_paths["onnx"])
    del graph.metadata_props[:]
    onnx.save(graph, tmp_path / "no_card.onnx")
    for name in ("no_weights.xml", "truncated.xml"):
        shutil.copy(export_paths["openvino"] / "model.xml", tmp_path / name)
    (tmp_path / "truncated.bin").write_bytes((export_paths["openvino"] / "model.bin").read_bytes()[:5000])
    for name, message in {
        "truncated.onnx": "is truncated, corrupt",
        "no_card.onnx": "not written by `skyablate export`",
        "no_weights.xml": "needs its weights, no_weights.bin",
        "truncated.xml": "OpenVINO cannot load",
    }.items():
        with pytest.raises(SkyablateError, match=message):
            api.load(tmp_path / name)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_predict_tiles_a_large_image_and_rejects_one_above_the_pixel_limit(skyablate, export_paths, tmp_path):
    Image.new("L", (8000, 6000), 90).save(tmp_path / "large.jpg")
    Image.new("1", (20_000, MAX_PIXELS // 20_000 + 1)).save(tmp_path / "huge.png", compress_level=1)
    graph = copy_with_settings(export_paths["onnx"], tmp_path / "plain.onnx", {"preprocess": {}})
    arguments = "--tile", 2048, "--confidence", 0, "scoring.max_detections=5"
    result = skyablate("predict", graph, tmp_path, "--out", tmp_path / "out", *arguments)
    assert (result.status, "huge.png has more than 250 million pixels" in result.err) == (1, True)
    boxes = np.array([row["box"] for row in json.loads((tmp_path / "out/detections.json").read_text())])
    assert (boxes[:, 2:].max(axis=0) > (6000, 4000)).all()
    assert (boxes[:, 2:] <= (8000, 6000)).all()
    assert Image.open(tmp_path / "out/large.jpg").size == (8000, 6000)


def test_export_rejects_invalid_arguments_before_writing(
    skyablate, customized_run, export_paths, tmp_path, monkeypatch
):
    (tmp_path / "existing.bin").write_text("user data")
    for arguments, message in [
        ((customized_run.path, "--out", tmp_path / "a.onnx", "--format", "openvino"), "needs the suffix .xml"),
        ((customized_run.path, "--out", tmp_path / "existing.xml"), "would overwrite"),
        ((customized_run.path, "--out", tmp_path / "a.onnx", "neck=aff"), "'neck' cannot be set"),
        ((export_paths["onnx"], "--out", tmp_path / "a.xml"), "already an exported model"),
    ]:
        result = skyablate("export", *arguments)
        assert (result.status, message in result.err) == (2, True), result.err
    monkeypatch.setattr(model_card, "find_spec", lambda name: None if name == "openvino" else find_spec(name))
    assert "pip install '.[openvino]'" in skyablate("export", customized_run.path, "--out", tmp_path / "a.xml").err
    assert [path.name for path in tmp_path.iterdir()] == ["existing.bin"]


@pytest.mark.real_data
def test_export_of_an_upstream_checkpoint_matches_upstream_detections(skyablate, real_data, tmp_path):
    directory = real_data / "yolov5n"
    assert "stores no dataset" in skyablate("export", directory / "yolov5n.pt", "--out", tmp_path, "--int8").err
    run_export(skyablate, directory / "yolov5n.pt", tmp_path / "n.onnx")
    expected = np.array(json.loads((directory / "crowded.json").read_text())["detections_xyxy_score_class"])
    for model in (directory / "yolov5n.pt", tmp_path / "n.onnx"):
        detections = api.load(model, "precision=float32")(directory / "crowded.png")
        np.testing.assert_allclose(detections.boxes, expected[:, :4].clip(0, (640, 512) * 2), atol=0.01)
        np.testing.assert_allclose(detections.scores, expected[:, 4], atol=1e-4)
        assert detections.labels.tolist() == expected[:, 5].tolist()
