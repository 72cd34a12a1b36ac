import pytest
import torch

from skyablate.builders import build_optimizer_factory
from skyablate.training.lr_scheduler import build_parameter_groups
from skyablate.training.musgd import MuSgd
from support import build_test_detector, compose_settings


def test_musgd_adds_an_orthogonal_update_to_that_of_sgd():
    torch.manual_seed(0)
    parameters = [torch.zeros(8, 4, 3, 3, requires_grad=True), torch.zeros(8, requires_grad=True)]
    gradients = [torch.randn_like(parameter) for parameter in parameters]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.clone()
    MuSgd(parameters, lr=0.1, momentum=0.9, weight_decay=0).step()
    kernel_rest, bias_rest = (-value.detach() / 0.1 - 1.9 * g for value, g in zip(parameters, gradients, strict=True))
    left, _, right = torch.linalg.svd(gradients[0].flatten(1), full_matrices=False)
    # Five Newton-Schulz iterations leave the singular values between 0.68 and 1.2.
    torch.testing.assert_close(left.T @ kernel_rest.flatten(1) @ right.T / 0.2, torch.eye(8), rtol=0.35, atol=0.03)
    assert bias_rest.abs().max() < 1e-5


def test_auto_optimizer_makes_the_peers_choice():
    detector = build_test_detector("model=yolo26n", classes=3)
    factory = build_optimizer_factory(compose_settings("model=yolo26n", "budget=paper"))
    short, long = (
        factory(build_parameter_groups(detector), head=detector.head, update_count=count) for count in (10_000, 10_002)
    )
    assert (type(short), short.defaults["lr"]) == (torch.optim.AdamW, pytest.approx(0.001429))
    assert (type(long), long.defaults["lr"]) == (MuSgd, 0.01)
    assert [len(group["params"]) for group in long.param_groups if group["lr_factor"] == 3] == [30, 30, 24]
