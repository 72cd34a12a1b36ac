import math

import pytest
import torch
from torchvision.ops import box_iou

from skyablate.detection import NearestCells, SimOta
from skyablate.structures import Predictions, Targets
from support import OperationRecorder, make_targets

SIMOTA = SimOta(["p3", "p4", "p5"], top_k=10, iou_weight=3)
SIMOTA_GRIDS = ((8, 12), (4, 6), (2, 3))  # a 96x64 input
CELLS = [
    (stride, x, y)
    for stride, (rows, columns) in zip((8, 16, 32), SIMOTA_GRIDS, strict=True)
    for y in range(rows)
    for x in range(columns)
]
NEAREST = NearestCells(["p3", "p4"], top_k=10, spread=0.25, iou_power=2, score_power=0.5)
NEAREST_GRIDS = ((16, 24), (8, 12))  # a 192x128 input, with 384 + 96 = 480 cells


def make_simota_predictions(outputs):
    return Predictions(outputs[..., :4], outputs[..., 4], outputs[..., 5:], SIMOTA_GRIDS)


def make_nearest_predictions(outputs, grids=NEAREST_GRIDS):
    return Predictions(outputs[..., :4], None, outputs[..., 4:], grids)


def get_accepted_pairs(matches):
    return matches.priors[matches.weights > 0], matches.targets[matches.weights > 0]


def match_simota_with_loops(predictions, boxes, targets):
    """Return the set of (prior, target) pairs, computed one candidate at a time."""
    costs_by_prior = {}
    for index, (box, label, image) in enumerate(zip(*targets, strict=True)):
        x1, y1, x2, y2 = box.tolist()
        ious = box_iou(boxes[image], box[None])[:, 0].tolist()
        scores, candidates = predictions.compute_scores()[image].sqrt().tolist(), []
        for prior, (stride, x, y) in enumerate(CELLS):
            if abs(x - (x1 + x2) / 2 // stride) <= 2 and abs(y - (y1 + y2) / 2 // stride) <= 2:
                is_inside = x1 < (x + 0.5) * stride < x2 and y1 < (y + 0.5) * stride < y2
                class_cost = -sum(math.log(p if c == label else 1 - p) for c, p in enumerate(scores[prior]))
                candidates.append((class_cost - 3 * math.log(ious[prior] + 1e-8) + 1000 * (not is_inside), prior))
        dynamic_k = max(int(sum(sorted(ious[prior] for _, prior in candidates)[-10:])), 1)
        for cost, prior in sorted(candidates)[:dynamic_k]:
            costs_by_prior.setdefault(int(image) * len(CELLS) + prior, []).append((cost, index))
    return {(prior, min(costs)[1]) for prior, costs in costs_by_prior.items()}


def test_simota_decode_gives_known_box():
    outputs, prior = torch.zeros(1, len(CELLS), 7), CELLS.index((16, 2, 1))
    outputs[0, prior, :4] = torch.tensor([0.25, -1, math.log(2), 0])
    box = SIMOTA.decode(make_simota_predictions(outputs))[0, prior]
    assert box.tolist() == pytest.approx([44 - 16, 8 - 8, 44 + 16, 8 + 8])


@pytest.mark.parametrize("seed", range(3))
def test_simota_match_equals_reference_loop(seed):
    torch.manual_seed(seed)
    corners = (torch.rand(30, 2, 2) * torch.tensor([96, 64])).sort(dim=1).values
    targets = Targets(corners.flatten(1), torch.randint(2, (30,)), torch.randint(2, (30,)))
    predictions = make_simota_predictions(torch.randn(2, len(CELLS), 7))

    matches, boxes = SIMOTA.match(predictions, targets), SIMOTA.decode(predictions)
    pairs = [tuple(pair) for pair in torch.stack(get_accepted_pairs(matches), dim=1).tolist()]
    assert sorted(pairs) == sorted(match_simota_with_loops(predictions, boxes, targets))
    assert (matches.weights.sum().item(), matches.per_level.sum()) == (pytest.approx(3), len(pairs))
    torch.testing.assert_close(matches.boxes, boxes.flatten(0, 1)[matches.priors])


def test_simota_match_handles_duplicate_and_empty_targets():
    predictions = make_simota_predictions(torch.zeros(1, len(CELLS), 7))
    priors, _ = get_accepted_pairs(SIMOTA.match(predictions, make_targets((0, 0, 9, 9, 30, 30), (0, 0, 9, 9, 30, 30))))
    assert len(priors) == len(priors.unique()) > 0
    assert SIMOTA.match(predictions, make_targets()).per_level.tolist() == [0, 0, 0]


def test_nearest_cells_matches_box_between_cell_centers_to_nearest_cell():
    matches = NEAREST.match(make_nearest_predictions(torch.zeros(1, 480, 6)), make_targets((0, 1, 40.5, 24.5, 43, 27)))
    assert get_accepted_pairs(matches)[0][0] == 3 * 24 + 5


def test_nearest_cells_matches_large_box_to_coarse_level():
    matches = NEAREST.match(make_nearest_predictions(torch.zeros(1, 480, 6)), make_targets((0, 0, 30, 10, 150, 120)))
    assert matches.per_level[0] == 0 < matches.per_level[1]


@pytest.mark.parametrize("seed", range(3))
def test_nearest_cells_matches_each_cell_to_one_nearby_box_of_the_same_image(seed):
    rng = torch.Generator().manual_seed(seed)
    centers = torch.rand(60, 2, generator=rng) * torch.tensor([192, 128])
    half_sizes = 2 ** (6 * torch.rand(60, 2, generator=rng))
    rows = torch.cat([torch.randint(2, (60, 2), generator=rng), centers - half_sizes, centers + half_sizes], dim=1)
    targets, predictions = make_targets(*rows.tolist()), make_nearest_predictions(torch.randn(2, 480, 6, generator=rng))
    matches = NEAREST.match(predictions, targets)
    priors, target_indices = get_accepted_pairs(matches)
    assert len(priors) == len(priors.unique())
    assert torch.equal(priors // 480, targets.images[target_indices])
    prior_boxes = NEAREST.decode(make_nearest_predictions(torch.zeros(2, 480, 6))).flatten(0, 1)[priors]
    strides = torch.where(priors % 480 < 384, 8, 16)[:, None]
    assert (((prior_boxes[:, :2] + prior_boxes[:, 2:]) / 2 - centers[target_indices]).abs() <= 2.5 * strides).all()
    torch.testing.assert_close(matches.boxes, NEAREST.decode(predictions).flatten(0, 1)[matches.priors])


def test_nearest_cells_memory_is_nearly_independent_of_cell_count():
    targets = make_targets(*((0, 0, x, y, x + 7, y + 7) for x in range(2, 600, 10) for y in range(2, 600, 10)))

    def measure_allocated_bytes(side):
        predictions = make_nearest_predictions(torch.zeros(1, 5 * side**2, 6), ((2 * side,) * 2, (side,) * 2))
        with OperationRecorder() as operations:
            matches = NEAREST.match(predictions, targets)
        assert len(get_accepted_pairs(matches)[1].unique()) == 3600
        return operations.bytes

    assert measure_allocated_bytes(160) < 1.1 * measure_allocated_bytes(40)


def test_nearest_cells_encoded_boxes_decode_to_targets():
    targets = make_targets((0, 1, 40.5, 24.5, 43, 29), (1, 0, 30, 10, 150, 120), (1, 0, 0, 0, 5, 9))
    outputs = torch.randn(2, 480, 6, generator=torch.Generator().manual_seed(0))
    matches = NEAREST.match(make_nearest_predictions(outputs), targets)
    priors, target_indices = get_accepted_pairs(matches)
    outputs.view(-1, 6)[priors, :4] = matches.encoded[matches.weights > 0]
    boxes = NEAREST.decode(make_nearest_predictions(outputs)).flatten(0, 1)
    torch.testing.assert_close(boxes[priors], targets.boxes[target_indices])
