"""YOLOv5n compared with the upstream implementation's outputs for the same weights."""

import json

import pytest
import torch

from skyablate.builders import build_criterion
from skyablate.data.decoding import decode_image
from skyablate.inference.backends.torch import TorchBackend
from skyablate.models.detector import to_network_input
from skyablate.models.weights import read_weights
from skyablate.ops.nms import non_max_suppression
from support import build_test_detector, compose_settings, make_targets

YOLOV5N_OVERRIDES = ("model=yolov5n", "budget=paper")


@pytest.fixture(scope="module")
def detector(real_data):
    detector = build_test_detector(*YOLOV5N_OVERRIDES, classes=80)
    detector.load_state_dict(read_weights(real_data / "yolov5n" / "yolov5n.pt").tensors)
    return detector.eval()


@pytest.fixture(params=["sparse", "crowded"])
def crop(real_data, request):
    pixels = decode_image(real_data / "yolov5n" / f"{request.param}.png")
    expected = json.loads((real_data / "yolov5n" / f"{request.param}.json").read_text())
    return to_network_input(torch.from_numpy(pixels)[None]), expected


@pytest.mark.real_data
def test_yolov5n_detections_equal_upstream(detector, crop):
    image, expected = crop
    boxes, scores = TorchBackend(detector, compose_settings().scoring).forward(image)
    detections = non_max_suppression(
        boxes[0], scores[0], min_confidence=0.25, nms_iou=0.45, max_detections=300, several_classes=False
    )
    expected_rows = torch.tensor(expected["detections_xyxy_score_class"])
    torch.testing.assert_close(torch.tensor(detections.boxes).float(), expected_rows[:, :4], atol=2e-3, rtol=0)
    torch.testing.assert_close(torch.tensor(detections.scores).float(), expected_rows[:, 4], atol=2e-5, rtol=0)
    assert detections.labels.tolist() == expected_rows[:, 5].tolist()


@pytest.mark.real_data
def test_yolov5n_matches_and_loss_terms_equal_upstream(detector, crop):
    image, expected = crop
    targets = make_targets(*((0, *row) for row in expected["targets_class_xyxy"]))
    with torch.no_grad():
        predictions = detector(image)
    matches = detector.assigner.match(predictions, targets)
    terms = build_criterion(compose_settings(*YOLOV5N_OVERRIDES))(predictions, targets, matches)

    assert matches.per_level.tolist() == expected["matches_per_level"]
    assert terms["box"].item() == pytest.approx(expected["loss"]["box"], rel=1e-4)
    assert terms["class"].item() == pytest.approx(expected["loss"]["class"], rel=1e-4)
    # The last match of a prior sets its objectness target, and the order of matches differs from upstream.
    assert terms["objectness"].item() == pytest.approx(expected["loss"]["objectness"], rel=0.01)
