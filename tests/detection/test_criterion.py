import math
from functools import cache

import pytest
import torch

from skyablate.builders import build_criterion
from skyablate.config.groups import find_options
from skyablate.config.instantiate import instantiate_partial
from skyablate.detection import QualityCriterion, box_losses
from skyablate.detection.box_distribution import compute_distribution_loss, compute_expectation
from skyablate.structures import Matches, Predictions
from support import OperationRecorder, compose_settings, make_targets

GRIDS = ((80, 80), (40, 40), (20, 20))
OPTIONS = [f"{group}={name}" for group in ("loss", "assigner") for name in find_options()[group]]


@cache
def build_assigner(*overrides, levels=("p3", "p4", "p5")):
    return instantiate_partial("assigner", compose_settings(*overrides).assigner)(levels)


def make_predictions(outputs, grids=GRIDS):
    return Predictions(outputs[..., :4], outputs[..., 4], outputs[..., 5:], grids)


def compute_terms(targets, *overrides, num_classes=10, dtype=torch.float32, logit=0.0):
    predictions = make_predictions(torch.full((2, 25200, 5 + num_classes), logit, dtype=dtype, requires_grad=True))
    criterion = build_criterion(compose_settings("budget=paper", *overrides))
    return criterion(predictions, targets, build_assigner().match(predictions, targets))


def test_criterion_gives_known_terms_for_zero_logits():
    # Only the first level has anchors for this box, and a logit of 0 has a loss of log 2 for any target.
    terms = compute_terms(make_targets((0, 3, 101, 101, 106, 108)), "resolution=1280")
    assert terms["objectness"].item() == pytest.approx(math.log(2) * (4 + 1 + 0.4) * 2**2)
    assert terms["class"].item() == pytest.approx(math.log(2) * 0.5 * 10 / 80)


def test_criterion_uses_cross_entropy_for_softmax_classes_whose_scores_sum_to_objectness():
    outputs = torch.zeros(1, 25200, 8)
    outputs[..., 5:] = torch.tensor([1.0, 1, 2]).log()
    predictions, targets = make_predictions(outputs)._replace(softmax=True), make_targets((0, 1, 101, 101, 106, 108))
    matches = build_assigner().match(predictions, targets)
    terms = build_criterion(compose_settings("budget=paper"))(predictions, targets, matches)
    assert terms["class"].item() == pytest.approx(math.log(4) * 0.5 / 80)
    assert predictions.compute_scores()[0, 0].tolist() == pytest.approx([0.125, 0.125, 0.25])


def test_criterion_class_term_is_zero_for_one_class():
    assert compute_terms(make_targets((0, 0, 100, 100, 120, 130)), num_classes=1)["class"] == 0


def test_criterion_box_loss_changes_only_the_box_term():
    targets = make_targets((0, 1, 101, 102, 120, 133))
    ciou, focal = compute_terms(targets, logit=0.3), compute_terms(targets, "loss=focal_eiou", logit=0.3)
    assert ciou["box"] != focal["box"]
    assert (ciou["objectness"], ciou["class"]) == (focal["objectness"], focal["class"])


def test_criterion_has_only_an_objectness_term_without_targets():
    terms = compute_terms(make_targets())
    assert (terms["box"], terms["class"]) == (0, 0)
    assert 0 < terms["objectness"] < math.inf
    sum(terms.values()).backward()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_criterion_computes_in_float32_where_half_precision_area_overflows(dtype):
    targets = make_targets((1, 2, 337.3, 330, 637.3, 630))
    assert compute_terms(targets, dtype=dtype, logit=0.5) == compute_terms(targets, logit=0.5)


@pytest.mark.parametrize("option", OPTIONS)
def test_criterion_neither_synchronizes_nor_loops_over_images(option):
    criterion, assigner = build_criterion(compose_settings(option)), build_assigner(option)

    def record_operations(batch_size):
        outputs = torch.zeros(batch_size, 84 * assigner.priors_per_cell, 8, requires_grad=True)
        predictions = make_predictions(outputs, ((8, 8), (4, 4), (2, 2)))
        targets = make_targets(*((image, 0, 10, 10, 30, 30) for image in range(batch_size)))
        with OperationRecorder() as operations:
            sum(criterion(predictions, targets, assigner.match(predictions, targets)).values()).backward()
        return operations.names

    names = record_operations(2)
    assert names == record_operations(6)
    if option == "assigner=task_aligned":
        names.remove("_local_scalar_dense")  # on a CPU only; test_cuda_graph.py checks the path of a GPU
    assert not {"_local_scalar_dense", "nonzero", "masked_select", "index", "index_put_"} & set(names)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["assigner=simota", "assigner=anchors"])
def test_match_memory_for_one_crowded_image_is_nearly_independent_of_batch_size(option):
    assigner, criterion = build_assigner(option, levels=("p2", "p3", "p4", "p5")), build_criterion(compose_settings())
    targets = make_targets(*((0, 0, x, y, x + 7, y + 7) for x in range(2, 600, 10) for y in range(2, 600, 10)))

    def measure_allocated_bytes(batch_size):
        outputs = torch.zeros(batch_size, 34000 * assigner.priors_per_cell, 7)
        predictions = make_predictions(outputs, ((160, 160), *GRIDS))
        with OperationRecorder() as operations:
            matches = assigner.match(predictions, targets)
        assert sum(criterion(predictions, targets, matches).values()).isfinite()
        assert len(matches.targets[matches.weights > 0].unique()) == 3600
        return operations.bytes

    single_image_bytes = measure_allocated_bytes(1)
    assert measure_allocated_bytes(16) < 1.2 * single_image_bytes
    assert single_image_bytes < 3600 * 34000 * 4  # one float32 matrix of targets x cells


def test_quality_criterion_gives_known_terms():
    """Two priors and two classes, with all scores 0.5. One match has an IoU of 0.75, and the other is rejected."""
    criterion = QualityCriterion(box_losses.iou, 640, box_gain=2, quality_gain=3, class_gain=5, focus=2)
    boxes = torch.tensor([[0.0, 0, 10, 7.5], [0, 0, 10, 10]])
    matches = Matches(torch.tensor([1, 0]), torch.tensor([0, 0]), boxes, torch.tensor([1.0, 0]), torch.tensor([1]))
    predictions, targets = make_predictions(torch.zeros(1, 2, 7), ((1, 2),)), make_targets((0, 1, 0, 0, 10, 10))
    terms = criterion(predictions._replace(objectness=None), targets, matches)
    focal_loss = math.log(2) * (3 * 0.5**2 + 0.25**2)
    expected = {"box": 2 * 0.25, "quality": 3 * focal_loss, "class": 5 * math.log(2)}
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected)

    # With an objectness of 0.5, all scores are 0.25.
    focal_loss = -3 * math.log(0.75) * 0.25**2 - (0.75 * math.log(0.25) + 0.25 * math.log(0.75)) * 0.5**2
    assert criterion(predictions, targets, matches)["quality"].item() == pytest.approx(3 * focal_loss)


def test_quality_criterion_only_lowers_scores_without_targets():
    outputs, criterion = torch.zeros(2, 8400, 7, requires_grad=True), QualityCriterion(box_losses.giou, 640, 1, 1, 1, 2)
    predictions, targets = make_predictions(outputs)._replace(objectness=None), make_targets()
    matches = build_assigner("assigner=nearest").match(predictions, targets)
    sum(criterion(predictions, targets, matches).values()).backward()
    assert (outputs.grad[..., 5:] > 0).all()
    assert (outputs.grad[..., :4] == 0).all()


def test_box_distribution_gives_known_expectation_and_loss():
    logits = torch.tensor([0.1, 0.2, 0.7]).log().expand(3, 3)  # bins at -3, 0 and 3
    assert compute_expectation(logits)[0].item() == pytest.approx(1.8)
    expected = [-(2 * math.log(0.2) + math.log(0.7)) / 3, -math.log(0.2), -math.log(0.1)]
    assert compute_distribution_loss(logits, torch.tensor([1.0, 0, -9])).tolist() == pytest.approx(expected)
