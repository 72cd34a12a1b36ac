"""Coordinate attention, EMA and SimAM, compared with their papers' equations evaluated one value at a time."""

import math
from itertools import product

import numpy as np
import pytest
import torch

from skyablate.nn.attention import CoordinateAttention, EfficientMultiScaleAttention, Seca, SimAm


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum()


def randomize_state(module):
    """Give every parameter and norm statistic of `module` a random value. Return the state as NumPy arrays."""
    torch.manual_seed(0)
    for name, tensor in module.eval().state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if name.endswith("running_var") else -1, 1)
    return {name: tensor.squeeze().double().numpy() for name, tensor in module.state_dict().items()}


def test_coordinate_attention_gates_each_cell_by_its_row_and_its_column():
    attention = CoordinateAttention(4)
    state, x = randomize_state(attention), torch.randn(2, 4, 3, 5)

    def compute_gate(layer, means):
        hidden = state["reduce.conv.weight"] @ means - state["reduce.norm.running_mean"]
        hidden = hidden / np.sqrt(state["reduce.norm.running_var"] + 1e-3) * state["reduce.norm.weight"]
        hidden = hidden + state["reduce.norm.bias"]
        return sigmoid(state[f"{layer}.weight"] @ (hidden * sigmoid(hidden)) + state[f"{layer}.bias"])

    image, actual = x[1].numpy(), attention(x)[1].detach()
    for i, j in product(range(3), range(5)):
        gate = compute_gate("rows", image[:, i].mean(1)) * compute_gate("columns", image[:, :, j].mean(1))
        np.testing.assert_allclose(actual[:, i, j], image[:, i, j] * gate, atol=1e-5)


def test_ema_gates_each_group_by_the_cross_products_of_its_branches():
    attention = EfficientMultiScaleAttention(6, groups=2)
    state, x = randomize_state(attention), torch.randn(2, 6, 3, 4)
    group, actual = x[1, 3:].numpy(), attention(x)[1, 3:].detach()
    gated, local, padded = np.empty((3, 3, 4)), np.empty((3, 3, 4)), np.pad(group, ((0, 0), (1, 1), (1, 1)))
    for i, j in product(range(3), range(4)):
        row_gate, column_gate = (
            sigmoid(state["strip_conv.weight"] @ cells.mean(1) + state["strip_conv.bias"])
            for cells in (group[:, i], group[:, :, j])
        )
        gated[:, i, j] = group[:, i, j] * row_gate * column_gate
        window = padded[:, i : i + 3, j : j + 3]
        local[:, i, j] = (state["local_conv.weight"] * window).sum((1, 2, 3)) + state["local_conv.bias"]
    for channel, weight, bias in zip(gated, state["norm.weight"], state["norm.bias"], strict=True):
        channel[:] = (channel - channel.mean()) / math.sqrt(channel.var() + 1e-5) * weight + bias
    logits = sum(softmax(a.mean((1, 2))) @ b.reshape(3, 12) for a, b in ((gated, local), (local, gated)))
    np.testing.assert_allclose(actual, group * sigmoid(logits.reshape(3, 4)), atol=1e-5)


def test_ema_accepts_a_channel_count_that_the_group_count_does_not_divide():
    assert EfficientMultiScaleAttention(12, groups=8)(torch.ones(1, 12, 2, 3)).shape == (1, 12, 2, 3)


def test_simam_gates_by_the_inverse_energy():
    # The mean is 3, the squared deviations are 4, 1, 0 and 9, and the variance is 14 / 3.
    expected = [x * sigmoid((x - 3) ** 2 / (4 * (14 / 3 + 0.5)) + 0.5) for x in (1, 2, 3, 6)]
    x = torch.tensor([[[[1.0, 2.0], [3.0, 6.0]], [[0.0, 0.0], [0.0, 0.0]]]])
    assert SimAm(2, regularization=0.5)(x).flatten().tolist() == pytest.approx([*expected, 0, 0, 0, 0])


@pytest.mark.parametrize("x", [torch.ones(1, 1, 1, 1), torch.tensor([[[[1e3, -1e3]]]]).half()], ids=["cell", "fp16"])
def test_simam_is_finite_for_one_cell_and_for_large_half_precision_values(x):
    assert SimAm(1)(x).isfinite().all()


@pytest.mark.parametrize(
    "build_attention", [CoordinateAttention, SimAm, lambda channels: Seca(channels, average="features")]
)
def test_attention_gradient_of_the_cpu_kernels_equals_that_of_torch(build_attention):
    torch.manual_seed(0)
    attention, x = build_attention(8), torch.randn(2, 8, 3, 5).contiguous(memory_format=torch.channels_last)
    gradients = []
    for dtype in (torch.float32, torch.float64):  # the kernels do not run in float64
        inputs = x.to(dtype, copy=True).requires_grad_()
        gradients.append(torch.autograd.grad(attention.to(dtype)(inputs).square().sum(), inputs)[0].float())
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
