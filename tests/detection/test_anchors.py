from collections import Counter

import pytest
import torch

from skyablate.detection import AnchorAssigner
from skyablate.structures import Predictions, Targets
from support import compose_settings, make_targets

GRIDS = ((8, 12), (4, 6), (2, 3))  # a 96x64 input
PRIOR_COUNT = 3 * sum(rows * columns for rows, columns in GRIDS)


def build_assigner(levels=("p3", "p4", "p5")):
    options = {key: value for key, value in compose_settings().assigner.items() if not key.startswith("_")}
    return AnchorAssigner(levels, **options)


def make_predictions(boxes):
    return Predictions(boxes, torch.zeros(boxes.shape[:2]), torch.zeros(*boxes.shape[:2], 2), GRIDS)


def make_small_sizes():
    return (torch.randn(2000, 2, generator=torch.Generator().manual_seed(0)) * 0.6 + 1.5).exp()


def match_with_loops(assigner, targets):
    """Return the count of each (prior, target) pair, computed without tensor operations."""
    pair_counts = Counter()
    for index, ((x1, y1, x2, y2), image) in enumerate(zip(targets.boxes.tolist(), targets.images, strict=True)):
        offset = int(image) * PRIOR_COUNT
        for (rows, columns), stride, anchors in zip(GRIDS, (8, 16, 32), assigner.anchors.tolist(), strict=True):
            x, y = (x1 + x2) / 2 / stride, (y1 + y2) / 2 / stride
            x_neighbor = int(x) + (1 if x % 1 > 0.5 else -1), int(y)
            y_neighbor = int(x), int(y) + (1 if y % 1 > 0.5 else -1)
            for column, row in ((int(x), int(y)), x_neighbor, y_neighbor):
                for anchor_index, (width, height) in enumerate(anchors):
                    is_within_ratio = 1 / 4 < (x2 - x1) / width < 4 and 1 / 4 < (y2 - y1) / height < 4
                    if is_within_ratio and 0 <= column < columns and 0 <= row < rows:
                        pair_counts[offset + 3 * (row * columns + column) + anchor_index, index] += 1
            offset += 3 * rows * columns
    return pair_counts


def test_anchor_decode_gives_known_box():
    raw_boxes = torch.zeros(1, PRIOR_COUNT, 4)
    prior = 3 * (8 * 12 + 1 * 6 + 2) + 1  # stride 16, row 1, column 2, the 62x45 anchor
    raw_boxes[0, prior] = torch.tensor([0.75, 0.5, 0.25, 0.5]).logit()
    box = build_assigner().decode(make_predictions(raw_boxes))[0, prior]
    assert box.tolist() == pytest.approx([40.25, 1.5, 55.75, 46.5])  # center (48, 24), size 15.5x45


@pytest.mark.parametrize("seed", range(3))
def test_anchor_match_equals_reference_loop_and_decoded_boxes(seed):
    torch.manual_seed(seed)
    corners = (torch.rand(60, 2, 2) * torch.tensor([96, 64])).sort(dim=1).values
    targets = Targets(corners.flatten(1), torch.zeros(60, dtype=torch.long), torch.randint(2, (60,)))
    assigner, predictions = build_assigner(), make_predictions(torch.randn(2, PRIOR_COUNT, 4))

    matches = assigner.match(predictions, targets)
    is_accepted = matches.weights > 0
    pairs = zip(matches.priors[is_accepted].tolist(), matches.targets[is_accepted].tolist(), strict=True)
    assert Counter(pairs) == match_with_loops(assigner, targets)
    assert matches.weights.sum().item() == pytest.approx(3)
    torch.testing.assert_close(matches.boxes, assigner.decode(predictions).flatten(0, 1)[matches.priors])


def test_anchor_match_keeps_priors_of_corner_box_within_its_image():
    targets = make_targets((1, 0, 90, 54, 102, 74))
    matches = build_assigner().match(make_predictions(torch.zeros(2, PRIOR_COUNT, 4)), targets)
    assert PRIOR_COUNT <= matches.priors.min() <= matches.priors.max() < 2 * PRIOR_COUNT


@pytest.mark.parametrize("levels", ["p3 p4 p5", "p2 p3 p4 p5"])
def test_anchor_fit_covers_small_boxes_and_sorts_anchors_by_area(levels):
    assigner = build_assigner(levels.split())
    sizes = torch.cat([make_small_sizes() / 2, torch.tensor([[1.28, 1.92]])])  # 4x6 px in a 2000 px image, at 640
    is_covered = assigner.fit(sizes)
    assert is_covered.float().mean() > 0.99
    assert is_covered[-1]
    areas = assigner.anchors.prod(dim=2).flatten()
    assert torch.equal(areas, areas.sort().values)
    assert areas.max() < 20**2


def test_anchor_fit_keeps_anchors_that_cover_the_boxes():
    assigner = build_assigner()
    assert assigner.fit(make_small_sizes() + 8).all()
    assert torch.equal(assigner.anchors, build_assigner().anchors)


@pytest.mark.parametrize(
    ("policy", "offset", "is_fitted"), [("fit", 8, True), ("fit", 0, True), ("keep", 0, False), ("coverage", 0, True)]
)
def test_anchor_fit_follows_policy(policy, offset, is_fitted):
    assigner = build_assigner()
    assigner.fit_policy = policy
    assigner.fit(make_small_sizes() + offset)
    assert torch.equal(assigner.anchors, build_assigner().anchors) != is_fitted


def test_anchor_fit_does_not_depend_on_global_seed():
    assigners = [build_assigner(), build_assigner()]
    for seed, assigner in enumerate(assigners):
        torch.manual_seed(seed)
        assigner.fit(make_small_sizes())
    assert torch.equal(assigners[0].anchors, assigners[1].anchors)
    assert not torch.equal(assigners[0].anchors, build_assigner().anchors)


def test_anchor_fit_accepts_fewer_boxes_than_anchors():
    assert build_assigner().fit(torch.tensor([[2.0, 2.0], [2.0, 2.0]])).all()
