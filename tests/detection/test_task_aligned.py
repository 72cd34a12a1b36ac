import math

import pytest
import torch
from torchvision.ops import complete_box_iou

from skyablate.detection import DualCriterion, TaskAligned, TaskAlignedCriterion, box_losses, task_aligned_assigner
from skyablate.structures import Batch, Matches, Predictions, Targets
from skyablate.training.cuda_graph import allocate_padded_batch
from support import OperationRecorder, make_targets

ASSIGNER = TaskAligned(["p3", "p4", "p5"], top_k=10, one_to_one_top_k=7, score_power=0.5, iou_power=6.0)


def make_predictions(width, height, batch_size=2, **fields):
    grids = tuple((height // stride, width // stride) for stride in ASSIGNER.strides)
    prior_count = sum(rows * columns for rows, columns in grids)
    boxes, logits = 0.5 + 3 * torch.rand(batch_size, prior_count, 4), torch.randn(batch_size, prior_count, 3)
    return Predictions(boxes, None, logits, grids, has_distances=True, **fields)


def make_random_targets(count, width, height, max_side, batch_size=2):
    corners = torch.rand(count, 2) * torch.tensor([width, height])
    boxes = torch.cat([corners, corners + 2 + max_side * torch.rand(count, 1) * (0.5 + torch.rand(count, 2) / 2)], 1)
    return Targets(boxes, torch.randint(3, (count,)), torch.randint(batch_size, (count,)))


def match_densely(predictions, targets):
    """Return the soft targets {(flat prior, target): score} from a full table of targets x priors for each image."""
    boxes, expected = ASSIGNER.decode(predictions), {}
    centers = ASSIGNER.decode(predictions._replace(boxes=predictions.boxes * 0))[0, :, :2]
    for image in targets.images.unique().tolist():
        (indices,) = (targets.images == image).nonzero(as_tuple=True)
        truth = targets.boxes[indices]
        reach = (truth[:, None, 2:] - truth[:, None, :2]).clamp(min=16) / 2
        is_inside = ((centers - (truth[:, None, :2] + truth[:, None, 2:]) / 2).abs() < reach).all(dim=2)
        ious = complete_box_iou(truth, boxes[image]).clamp(min=0) * is_inside
        alignments = predictions.classes[image].sigmoid().T[targets.labels[indices]].sqrt() * ious**6
        is_selected = (alignments >= alignments.topk(10).values[:, -1:]) & (alignments > 0)
        is_selected = torch.where(is_selected.sum(dim=0) > 1, ious == ious.amax(dim=0), is_selected)
        alignments, ious = alignments * is_selected, ious * is_selected
        scores = alignments * ious.amax(1, keepdim=True) / (alignments.amax(1, keepdim=True) + 1e-9)
        for row, prior in (scores > 1e-3).nonzero().tolist():
            expected[image * len(centers) + prior, indices[row].item()] = scores[row, prior].item()
    return expected


def get_scores(matches):
    rows = zip(matches.priors.tolist(), matches.targets.tolist(), matches.scores.tolist(), strict=True)
    return {(prior, target): score for prior, target, score in rows if score > 1e-3}


@pytest.mark.parametrize("seed", range(8))
def test_task_aligned_equals_a_dense_assignment(seed, monkeypatch):
    if seed % 2:  # as on a GPU
        monkeypatch.setattr(task_aligned_assigner, "_count_entries", lambda counts, capacity: capacity)
    torch.manual_seed(seed)
    predictions, targets = make_predictions(160, 96), make_random_targets(40, 160, 96, max_side=120)
    expected = match_densely(predictions, targets)
    assert len(expected) > 50
    _, padded_targets = allocate_padded_batch(Batch(torch.empty(0), targets), 40 + seed // 2)
    assert get_scores(ASSIGNER.match(predictions, padded_targets)) == pytest.approx(expected, abs=1e-4)


def test_task_aligned_decodes_negative_distances_to_a_valid_box():
    predictions = make_predictions(32, 32)
    predictions.boxes[0, 0] = torch.tensor([-2, 0.5, 1, 1])
    assert ASSIGNER.decode(predictions)[0, 0].tolist() == [20, 0, 20, 12]


def test_task_aligned_matches_one_prior_to_a_target_for_one_to_one_predictions():
    torch.manual_seed(0)
    predictions = make_predictions(160, 96, is_one_to_one=True, auxiliary=make_predictions(160, 96))
    matches = ASSIGNER.match(predictions, make_random_targets(12, 160, 96, max_side=60))
    assert matches.targets[matches.weights > 0].bincount().max() == 1
    assert matches.auxiliary.targets[matches.auxiliary.weights > 0].bincount().max() == 10


def test_task_aligned_keeps_small_targets_exact_above_its_capacity(monkeypatch):
    torch.manual_seed(0)
    predictions = make_predictions(128, 128)
    targets = make_targets((1, 0, 9, 9, 40, 30), *((0, 1, shift, 0, 128, 128 - shift) for shift in range(20)))
    expected = {pair: score for pair, score in match_densely(predictions, targets).items() if pair[1] == 0}
    monkeypatch.setattr(task_aligned_assigner, "MIN_PAIR_CAPACITY", 0)
    scores = get_scores(ASSIGNER.match(predictions, targets))
    assert {pair: score for pair, score in scores.items() if pair[1] == 0} == pytest.approx(expected, abs=1e-4)
    assert len({target for _, target in scores}) > 5


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_task_aligned_memory_is_not_proportional_to_boxes_times_cells(device):
    """The meta device takes the fixed-shape path of a GPU. One float32 table of boxes x cells would take 168 MB."""
    with torch.device(device):
        predictions, allocated_bytes = make_predictions(1504, 1504, batch_size=1), []
        for count in (2, 902):
            with OperationRecorder() as operations:
                ASSIGNER.match(predictions, make_random_targets(count, 1504, 1504, max_side=60, batch_size=1))
            allocated_bytes.append(operations.bytes)
    assert allocated_bytes[1] - allocated_bytes[0] < 40e6


def test_task_aligned_criterion_gives_only_the_background_loss_without_targets():
    predictions = make_predictions(64, 64)._replace(classes=torch.zeros(2, 84, 3))
    criterion, targets = TaskAlignedCriterion(box_losses.ciou, 64, 7.5, 0.5, 1.5), make_targets()
    terms = {
        name: term.item()
        for name, term in criterion(predictions, targets, ASSIGNER.match(predictions, targets)).items()
    }
    assert terms == pytest.approx({"box": 0, "class": 0.5 * 2 * 84 * 3 * math.log(2), "l1": 0})


def test_dual_criterion_shifts_its_weight_to_the_one_to_one_branch():
    criterion = DualCriterion(lambda predictions, *_: {"box": torch.tensor(float(not predictions.is_one_to_one))})
    predictions = make_predictions(32, 32, is_one_to_one=True, auxiliary=make_predictions(32, 32))
    weights = []
    for epoch in range(5):
        criterion.set_epoch(epoch, 5)
        weights.append(criterion(predictions, None, Matches(*[None] * 5, auxiliary=()))["box"].item())
    assert weights == pytest.approx([0.8, 0.625, 0.45, 0.275, 0.1])  # as recorded from the peer
