import math
import subprocess
import sys

import pytest
import torch
from torchvision.ops import box_iou, complete_box_iou_loss, generalized_box_iou_loss

from skyablate.builders import build_criterion
from skyablate.detection import box_losses
from skyablate.detection.inner_iou import inner_iou
from skyablate.detection.scylla_iou import siou
from skyablate.detection.wise_iou import WiseIou
from support import OperationRecorder, compose_settings

IOU_LOSSES = [box_losses.iou, box_losses.giou, box_losses.ciou, box_losses.eiou, box_losses.focal_eiou]
IOU_LOSSES += [siou, inner_iou]
# Pair 0 has an IoU of 1/7, an enclosing box of 4x5, centers (2, 1) and (3, 3), and sizes 4x2 and 2x4.
# Pair 1 has an IoU of 1/2, an enclosing box of 2x2, centers (1, 0.5) and (1, 1), and sizes 2x1 and 2x2.
PREDICTED = torch.tensor([[0.0, 0, 4, 2], [0, 0, 2, 1], [0, 0, 9, 9]])
TARGET = torch.tensor([[2.0, 1, 4, 5], [0, 0, 2, 2], [0, 0, 9, 8]])
WEIGHTS = torch.tensor([0.5, 0.5, 0])  # pair 2 is rejected


def make_random_boxes(seed):
    corners, sizes = torch.rand(2, 500, 2, generator=torch.Generator().manual_seed(seed)) * 30
    return torch.cat([corners, corners + sizes + 1], dim=1)


@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        (box_losses.iou, lambda a, b: 1 - box_iou(a, b).diagonal()),
        (box_losses.giou, generalized_box_iou_loss),
        (box_losses.ciou, complete_box_iou_loss),
    ],
)
def test_box_loss_values_and_gradients_equal_torchvision(loss, reference):
    predicted, target = make_random_boxes(0).requires_grad_(), make_random_boxes(1)
    values = [function(predicted, target) for function in (loss, reference)]
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(value.sum(), predicted)[0] for value in values))


def test_eiou_and_focal_eiou_give_known_values():
    predicted, target = torch.tensor([[0.0, 0, 4, 2]], requires_grad=True), torch.tensor([[2.0, 1, 4, 5]])
    # Intersection 2, union 14, enclosing box 4x5, centers (2, 1) and (3, 3), sizes 4x2 and 2x4.
    expected = 1 - 1 / 7 + 5 / 41 + 4 / 16 + 4 / 25
    eiou, focal = box_losses.eiou(predicted, target), box_losses.focal_eiou(predicted, target)
    assert eiou.item() == pytest.approx(expected)
    assert focal.item() == pytest.approx(expected / 7**0.5)
    gradients = [torch.autograd.grad(loss, predicted)[0] for loss in (eiou, focal)]
    torch.testing.assert_close(gradients[1], gradients[0] / 7**0.5)


@pytest.mark.parametrize("loss", IOU_LOSSES)
def test_box_loss_is_zero_on_target_and_invariant_to_scale_and_translation(loss):
    a, b = make_random_boxes(2), make_random_boxes(3)
    assert loss(a, a).abs().max() < 1e-6
    torch.testing.assert_close(loss(4 * a + 64, 4 * b + 64), loss(a, b), atol=1e-4, rtol=0)


@pytest.mark.parametrize("loss", IOU_LOSSES)
def test_box_loss_gradient_is_finite_for_degenerate_boxes(loss):
    predicted = torch.tensor([[5.0, 5, 5, 5], [5, 5, 90, 5], [500, 500, 501, 501]], requires_grad=True)
    loss(predicted, torch.tensor([[4.0, 4, 9, 9]]).expand(3, 4)).sum().backward()
    assert predicted.grad.isfinite().all()


def test_nwd_gives_known_value_and_has_a_gradient_for_disjoint_boxes():
    predicted = torch.tensor([[5.0, 0, 7, 2], [0, 0, 2, 2]], requires_grad=True)
    losses = box_losses.nwd(predicted, torch.tensor([[0.0, 2, 4, 6], [0, 0, 2, 2]]), constant=10)
    assert losses.tolist() == pytest.approx([1 - math.exp(-math.sqrt(16 + 9 + 1 + 1) / 10), 0], abs=1e-4)
    losses.sum().backward()
    assert predicted.grad.isfinite().all()
    assert predicted.grad[0, 0] + predicted.grad[0, 2] > 0


def test_focal_eiou_option_divides_by_the_sum_of_the_accepted_weights():
    eiou_losses, focus = (6 / 7 + 5 / 41 + 4 / 16 + 4 / 25, 1 / 2 + 0.25 / 8 + 1 / 4), (7**-0.5, 2**-0.5)
    expected = (focus[0] * eiou_losses[0] + focus[1] * eiou_losses[1]) / sum(focus)
    losses = build_criterion(compose_settings("loss=focal_eiou")).box_loss(PREDICTED, TARGET, weights=WEIGHTS)
    assert (losses * WEIGHTS).sum().item() == pytest.approx(expected)


@pytest.mark.parametrize("loss_type", [box_losses.NormalizedFocalEiou, WiseIou])
@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_module_loss_is_finite_without_overlap_or_matches_and_reads_nothing_on_the_host(loss_type, weight):
    loss, predicted, weights = loss_type(), (PREDICTED + 100).requires_grad_(), torch.full((3,), weight)
    with OperationRecorder() as operations:
        total = (loss(predicted, TARGET, weights) * weights).sum()
        total.backward()
    assert total.isfinite()
    assert predicted.grad.isfinite().all()
    assert not {"_local_scalar_dense", "nonzero", "lift_fresh"} & set(operations.names)


def test_siou_gives_known_value():
    angle_cost = 1 - 2 * math.sin(math.asin(2 / math.sqrt(5)) - math.pi / 4) ** 2
    distance_cost = sum(1 - math.exp(-(2 - angle_cost) * rho) for rho in ((1 / 4) ** 2, (2 / 5) ** 2))
    shape_cost = 2 * (1 - math.exp(-2 / 4)) ** 4
    assert siou(PREDICTED, TARGET)[0].item() == pytest.approx(6 / 7 + (distance_cost + shape_cost) / 2)


@pytest.mark.parametrize(("base", "penalty"), [("iou", 0), ("giou", 6 / 20), ("eiou", 5 / 41 + 4 / 16 + 4 / 25)])
def test_inner_iou_gives_known_value(base, penalty):
    # The auxiliary boxes are (-1, -0.5, 5, 2.5) and (1.5, 0, 4.5, 6): intersection 3 x 2.5, and areas of 18.
    assert inner_iou(PREDICTED, TARGET, 1.5, base)[0].item() == pytest.approx(1 - 7.5 / 28.5 + penalty)


def test_wiou_gives_known_value_and_detaches_the_focus_and_the_enclosing_box():
    loss, predicted = WiseIou(momentum=0.5), PREDICTED.clone().requires_grad_()
    actual = loss(predicted, TARGET, WEIGHTS)[0]
    mean = (1 + (6 / 7 + 1 / 2) / 2) / 2
    beta = 6 / 7 / mean
    focus = beta / (3 * 1.9 ** (beta - 3))
    assert loss.running_mean.item() == pytest.approx(mean)
    assert actual.item() == pytest.approx(focus * math.exp(5 / 41) * 6 / 7)
    # Increasing y1 by 1 lowers the union by 4, and the squared center distance by 2.
    expected_gradient = focus * math.exp(5 / 41) * (-2 * 4 / 14**2 - 2 / 41 * 6 / 7)
    assert torch.autograd.grad(actual, predicted)[0][0, 1].item() == pytest.approx(expected_gradient, rel=1e-5)


def test_wiou_updates_its_stored_mean_in_place_and_only_with_training_matches():
    loss = WiseIou(momentum=1)
    buffer = loss.running_mean
    loss(PREDICTED, TARGET, torch.zeros(3))
    loss.eval()(PREDICTED, TARGET, WEIGHTS)
    assert buffer == 1
    loss.train()(PREDICTED, TARGET, WEIGHTS)
    assert loss.state_dict() == {"running_mean": buffer}
    assert buffer.item() == pytest.approx((6 / 7 + 1 / 2) / 2)


@pytest.mark.slow
def test_wiou_has_the_mean_of_the_whole_batch_on_every_rank(tmp_path):
    code = f"""
import os, socket, torch
from torch import distributed
from skyablate.detection.wise_iou import WiseIou
os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
rank = int(os.fork() == 0)
distributed.init_process_group("gloo", store=distributed.FileStore("rendezvous", 2), rank=rank, world_size=2)
loss = WiseIou(momentum=1)
loss(torch.tensor([{PREDICTED.tolist()}[rank]]), torch.tensor([{TARGET.tolist()}[rank]]), torch.ones(1))
os.write(1, b"%f " % loss.running_mean.item())
distributed.destroy_process_group()
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, check=True, timeout=120)
    assert list(map(float, result.stdout.split()[-2:])) == pytest.approx([(6 / 7 + 1 / 2) / 2] * 2, abs=1e-5)
