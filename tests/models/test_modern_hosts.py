"""YOLOv8, YOLO11 and YOLO26 against the answers that benchmarks/peer_host_fixtures.py recorded from the peer."""

import contextlib
import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from skyablate.builders import build_criterion
from skyablate.errors import SkyablateError
from skyablate.evaluation.profiling import count_parameters
from skyablate.inference.loading import load_backend, resolve_for_evaluation, resolve_for_prediction
from skyablate.models.checkpoints import read_checkpoint, recognize_checkpoint
from skyablate.models.detector import to_network_input
from skyablate.models.weights import read_weights, transfer_weights
from skyablate.training.step import apply_criterion
from support import build_test_detector, compose_settings, make_random_batch, make_targets

FIXTURES = Path(__file__).parents[1] / "fixtures" / "hosts"
VAL = dict(np.load(FIXTURES / "val.npz"))
CLASSES = ("red", "green", "blue")
# With 10 classes, as ultralytics 8.4.190 counts them.
PEER_PARAMETERS = {
    "model=yolov8n": 3_012_798,
    "model=yolov8s": 11_139_470,
    "model=yolo11n": 2_591_790,
    "model=yolo11s": 9_431_662,
    "model=yolo26n": 2_507_700,
    "model=yolo26s": 9_955_604,
    "model=yolov8n scale=m": 25_862_110,
    "model=yolo11n scale=l": 25_318_190,
    "model=yolo26n scale=x": 58_831_668,
    "model=yolo26n levels=p2_p5": 2_518_352,
}


@pytest.fixture(scope="module", params=["yolov8n", "yolo11n", "yolo26n"])
def host(request):
    """Return the overrides, the detector and the recorded answers of a checkpoint. Its head gives all its outputs."""
    path = FIXTURES / f"{request.param}.pt"
    overrides = ("budget=paper", *recognize_checkpoint(path))
    detector = build_test_detector(*overrides, classes=3).eval().requires_grad_(False)
    detector.load_state_dict(read_checkpoint(path).tensors)
    detector.head.training = True
    return overrides, detector, np.load(path.with_suffix(".npz"))


def score_with_pycocotools(rows):
    """Return the mAP50 on the val images of `rows` of image index, xywh, score and label."""
    boxes = [
        {"id": index + 1, "image_id": image, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1], "area": 1}
        for index, (image, label, x1, y1, x2, y2) in enumerate(VAL["rows"].tolist())
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {
            "images": [{"id": index} for index in range(len(VAL["images"]))],
            "categories": [{"id": label} for label in range(3)],
            "annotations": [box | {"iscrowd": 0} for box in boxes],
        }
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(rows.astype(float)), "bbox")
        evaluation.params.iouThrs, evaluation.params.maxDets = np.array([0.5]), [500]
        evaluation.params.areaRng = evaluation.params.areaRng[:1]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation.eval["precision"].mean()


@pytest.mark.slow
@pytest.mark.parametrize(("overrides", "expected"), PEER_PARAMETERS.items())
def test_host_parameter_count_equals_the_peers(overrides, expected):
    assert count_parameters(build_test_detector(*overrides.split(), "budget=paper")) == expected


def test_host_raw_outputs_equal_the_peers(host):
    _, detector, expected = host
    outputs = detector(to_network_input(torch.from_numpy(VAL["images"][:1])))
    branches = {"one2one": outputs, "one2many": outputs.auxiliary} if outputs.is_one_to_one else {"one2many": outputs}
    for name, predictions in branches.items():
        boxes = predictions.boxes if predictions.box_logits is None else predictions.box_logits.flatten(2)
        np.testing.assert_allclose(boxes, expected[f"{name}_boxes"], rtol=0, atol=1e-4)
        np.testing.assert_allclose(predictions.classes, expected[f"{name}_scores"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("prefix", ["", "crowded_"])
def test_host_loss_terms_equal_the_peers(host, prefix):
    overrides, detector, expected = host
    images, rows = VAL[f"{prefix}images"][:4], VAL[f"{prefix}rows"]
    criterion = build_criterion(compose_settings(*overrides, f"resolution={images.shape[1]}"))
    predictions = detector(to_network_input(torch.from_numpy(images)))
    terms = apply_criterion(detector, criterion, predictions, make_targets(*rows[rows[:, 0] < 4].tolist()))
    np.testing.assert_allclose(list(terms.values()), expected[f"{prefix}loss_terms"], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode", "overrides"),
    [
        ("yolov8n", "nms", []),
        ("yolo11n", "nms", []),
        ("yolo26n", "nms_free", []),
        ("yolo26n", "nms", ["scoring.nms=true"]),
    ],
)
def test_host_map50_equals_the_peers(name, mode, overrides):
    source = resolve_for_evaluation(str(FIXTURES / f"{name}.pt"), Path(), [*overrides, "device=cpu"])
    backend, class_names = load_backend(source, "float32")
    rows = [
        [index, *box[:2], *box[2:] - box[:2], score, label]
        for index, detections in enumerate(backend(list(VAL["images"]), [(96, 96)] * len(VAL["images"])))
        for box, score, label in zip(detections.boxes, detections.scores, detections.labels, strict=True)
    ]
    expected = score_with_pycocotools(np.load(FIXTURES / f"{name}.npz")[f"{mode}_detections"])
    assert (class_names, expected > 0.6) == (CLASSES, True)
    assert score_with_pycocotools(np.array(rows)) == pytest.approx(expected, abs=0.002)


@pytest.mark.slow
def test_export_of_an_nms_free_checkpoint_predicts_without_nms(skyablate, tmp_path):
    path = FIXTURES / "yolo26n.pt"
    skyablate("export", str(path), "resolution=96", "--format", "onnx", "--out", str(tmp_path / "model.onnx"))
    source = resolve_for_prediction(str(tmp_path / "model.onnx"), Path(), [], 0.01)
    (detections,) = load_backend(source, "float32")[0]([VAL["images"][0]], [(96, 96)])
    rows = np.load(FIXTURES / "yolo26n.npz")["nms_free_detections"]
    rows = rows[(rows[:, 0] == 0) & (rows[:, 5] > 0.01)]
    _, first_indices = np.unique(rows[:, 1:5], axis=0, return_index=True)  # prediction keeps one class for each box
    np.testing.assert_allclose(detections.scores, rows[np.sort(first_indices), 5], atol=1e-4)


@pytest.mark.parametrize(("overrides", "expected"), [([], 96), (["resolution=160"], 160)])
def test_checkpoint_runs_at_its_training_size_by_default(overrides, expected):
    source = resolve_for_prediction(str(FIXTURES / "yolo11n.pt"), Path(), overrides, 0.25)
    assert source.settings.input_size == expected


def test_transfer_weights_fills_a_modified_host_from_a_checkpoint():
    path = FIXTURES / "yolo11n.pt"
    detector = build_test_detector("budget=paper", *recognize_checkpoint(path), "attention=seca", "neck=aff", classes=3)
    report = transfer_weights(read_weights(path), detector)
    assert (report.unused, report.fresh["head"]) == ({}, 0)
    assert report.fresh["backbone"] == count_parameters(detector.backbone.outputs)


def rename_pickled_class(directory, old_name, new_name):
    """Return a copy of the YOLO11 checkpoint in which a class has another name."""
    with zipfile.ZipFile(FIXTURES / "yolo11n.pt") as source, zipfile.ZipFile(directory / "edited.pt", "w") as copy:
        for name in source.namelist():
            content = source.read(name)
            copy.writestr(name, content.replace(old_name, new_name) if name.endswith("data.pkl") else content)
    return directory / "edited.pt"


@pytest.mark.parametrize(
    ("old_name", "new_name", "message"),
    [
        (b"\nDetect\n", b"\nSegment\n", "for segmentation"),
        (b"\nDetect\n", b"\nPose26\n", "for pose"),
        (b"\nDetect\n", b"\nOBB\n", "for oriented box"),
        (b"\nC2PSA\n", b"\nA2C2f\n", "layer 10 is A2C2f, expected C2PSA"),
        (b"ultralytics.nn.modules.block\nC2PSA\n", b"my_layers\nC2PSA\n", r"references my_layers\.C2PSA"),
        (b"\nSiLU\n", b"\nReLU\n", "uses the activation ReLU"),
    ],
)
def test_read_checkpoint_explains_an_unsupported_model(tmp_path, old_name, new_name, message):
    with pytest.raises(SkyablateError, match=rf"edited\.pt .*{message}"):
        read_checkpoint(rename_pickled_class(tmp_path, old_name, new_name), require_silu=True)


@pytest.mark.parametrize("neck", ["aff", "bifpn"])
def test_neck_option_keeps_the_hosts_lack_of_lateral_convolutions(neck):
    detector = build_test_detector("model=yolo11n", f"neck={neck}", "levels=p2_p5", "attention=seca")
    assert count_parameters(detector.neck.lateral) == 0
    assert detector(to_network_input(make_random_batch(64).images)).grids == ((16, 16), (8, 8), (4, 4), (2, 2))


def test_placement_replaces_a_body_that_widens_its_stage():
    detector = build_test_detector("model=yolo11n", "attention=identity", "placement=two_stages", "block=lmfem")
    projection, _ = detector.backbone.p2.body
    assert (projection.conv.in_channels, projection.conv.out_channels) == (8, 16)
    assert detector(to_network_input(make_random_batch(64).images)).classes.shape == (2, 84, 10)
