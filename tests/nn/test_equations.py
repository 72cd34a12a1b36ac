"""Each module compared with the closed-form value of its paper's equations, for constant weights."""

import math
from itertools import product

import pytest
import torch
from torch import nn

from skyablate.config.instantiate import instantiate_partial
from skyablate.models import DecoupledHead
from skyablate.models.kit import Kit
from skyablate.nn.attention import Cbam, Ecam, Msau, Seca, SqueezeExcitation
from skyablate.nn.blocks import LmFem
from skyablate.nn.fusion import Aff, Awf, WeightedSum
from skyablate.nn.layers import C3, ConvNorm, Focus, PyramidPooling, fold_batch_norms
from support import compose_settings

# One channel: mean 3, maximum 6, row means 1.5 and 4.5, column means 2 and 4.
X = torch.tensor([[[[1.0, 2.0], [3.0, 6.0]]]])


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def set_constant_weights(module, weight=1.0):
    """Set every kernel entry to `weight` and every bias to 0, and replace norms and SiLUs with identities."""
    for name, child in list(module.named_modules()):
        if isinstance(child, nn.BatchNorm1d | nn.BatchNorm2d | nn.SiLU):
            module.set_submodule(name, nn.Identity())
    for parameter in module.parameters():
        nn.init.constant_(parameter, weight if parameter.ndim > 1 else 0)
    return module.requires_grad_(False)


def assert_values(actual, expected):
    torch.testing.assert_close(actual.flatten(), torch.tensor(expected, dtype=torch.float32).flatten())


# With weights of 0.25 and 8 hidden units, the excitation of one channel is 8 x 0.25 x 0.25 = half its input.
# A strip of two cells is reached only by the center taps and by dilation 1, so eq. 6 gives w (3 center + neighbor) / 3.
ROW_LOGITS = [0.25 * (3 * 1.5 + 4.5) / 3, 0.25 * (3 * 4.5 + 1.5) / 3]
COLUMN_LOGITS = [0.25 * (3 * 2 + 4) / 3, 0.25 * (3 * 4 + 2) / 3]


def apply_gate(gate):
    """Return `X` multiplied by `gate(row_logit, column_logit)` at each cell."""
    return [[X[0, 0, i, j].item() * gate(ROW_LOGITS[i], COLUMN_LOGITS[j]) for j in range(2)] for i in range(2)]


def test_se_gates_by_the_mean():
    assert_values(set_constant_weights(SqueezeExcitation(1), 0.25)(X), apply_gate(lambda *_: sigmoid(1.5)))


def test_cbam_gates_channels_by_mean_and_maximum_then_cells():
    channel_gated = [value * sigmoid(1.5 + 3) for value in (1, 2, 3, 6)]
    expected = [value * sigmoid(0.25 * value + 0.25 * value) for value in channel_gated]
    assert_values(set_constant_weights(Cbam(1, kernel=1), 0.25)(X), expected)


def test_ecam_has_a_gate_for_each_row_and_each_column():
    assert_values(
        set_constant_weights(Ecam(1), 0.25)(X), apply_gate(lambda row, column: sigmoid(row) * sigmoid(column))
    )


def test_ecam_has_dilations_1_3_and_5():
    impulse = torch.zeros(1, 1, 13, 1)
    impulse[0, 0, 6] = 3
    rows, _ = set_constant_weights(Ecam(1)).compute_logits(impulse)
    assert_values(rows, [0, 1, 0, 1, 0, 1, 3, 1, 0, 1, 0, 1, 0])


def test_ecam_mixes_channels_only_if_dense():
    x = torch.cat([X, torch.zeros_like(X)], dim=1)
    for depthwise, expected in ((True, [0, 0]), (False, ROW_LOGITS)):
        rows, _ = set_constant_weights(Seca(2, depthwise=depthwise), 0.25).location.compute_logits(x)
        assert_values(rows[0, 1], expected)


def test_seca_option_averages_the_output_features_of_se_and_ecam():
    seca = set_constant_weights(instantiate_partial("attention", compose_settings("attention=seca").attention)(1), 0.25)
    expected = [
        x * sigmoid((x * sigmoid(1.5) + x * sigmoid(row) * sigmoid(column)) / 2)
        for x, (row, column) in zip((1, 2, 3, 6), product(ROW_LOGITS, COLUMN_LOGITS), strict=True)
    ]
    assert_values(seca(X), expected)


def test_seca_averages_logits_without_the_average_argument():
    assert_values(
        set_constant_weights(Seca(1), 0.25)(X), apply_gate(lambda row, column: sigmoid((1.5 + row + column) / 2))
    )


def test_seca_averages_gates_if_configured():
    expected = apply_gate(lambda row, column: sigmoid((sigmoid(1.5) + sigmoid(row) * sigmoid(column)) / 2))
    assert_values(set_constant_weights(Seca(1, average="gates"), 0.25)(X), expected)


def test_aff_gates_the_concatenation():
    aff = set_constant_weights(Aff([1, 1]), 0.25)
    aff.enhance.weight.zero_()[:, :, 1, 1] = 1
    pooled = [(6 + 3) / 2, (-1 - 3) / 2]
    gates = [sigmoid(value + sum(pooled) / 2) for value in pooled]
    assert_values(aff([X, -X]), [[v * gates[0] for v in (1, 2, 3, 6)], [-v * gates[1] for v in (1, 2, 3, 6)]])


def test_aff_mixes_channels_in_its_3x3_convolution_if_dense():
    # The 3x3 kernel covers all of X, so both channels become 0.25 x 12 = 3, and the excitation adds (3 + 3) / 2.
    aff = set_constant_weights(Aff([1, 1], depthwise=False), 0.25)
    assert_values(aff.compute_gate(torch.cat([X, torch.zeros_like(X)], dim=1)), [sigmoid(6)] * 2)


@pytest.mark.parametrize(
    "build_gate", [lambda: Cbam(16).compute_channel_gate, lambda: Aff([16]).compute_gate], ids=["cbam", "aff"]
)
def test_channel_gate_distinguishes_maxima_at_equal_means(build_gate):
    torch.manual_seed(0)
    flat, peaked = torch.ones(1, 16, 4, 4), torch.zeros(1, 16, 4, 4)
    peaked[:, :, 1, 1] = 16
    gate = build_gate()
    assert (gate(flat) - gate(peaked)).abs().max() > 0.05


def test_weighted_sum_normalizes_and_drops_negative_weights():
    fusion = WeightedSum([1, 1, 1])
    fusion.weights.data = torch.tensor([1.0, 3.0, -2.0])
    assert_values(fusion([X, 2 * X, 100 * X]), [7 * value / 4.0001 for value in (1, 2, 3, 6)])


def test_lmfem_concatenates_max_mean_local_and_point_branches():
    x = torch.zeros(1, 4, 1, 7)
    x[0, 0, 0, 3] = 25
    expected = [[0, 25, 25, 25, 25, 25, 0], [0, 1, 1, 1, 1, 1, 0], [0, 0, 25, 25, 25, 0, 0], [0, 0, 0, 25, 0, 0, 0]]
    assert_values(set_constant_weights(LmFem(4))(x), expected)


def test_pyramid_pooling_pools_over_5_9_and_13_cells():
    x = torch.zeros(1, 2, 1, 15)
    x[0, 0, 0, 7] = 1
    assert_values(set_constant_weights(PyramidPooling(2))(x)[0, 0], [0, 1, 1, 2, 2, 3, 3, 4, 3, 3, 2, 2, 1, 1, 0])


def test_awf_mixes_levels_by_a_softmax():
    awf = set_constant_weights(Awf({"p3": 1, "p4": 1}))
    for level in awf.values():
        level.weigh.weight.zero_()
        level.weigh.bias.copy_(torch.tensor([math.log(3), 0]))
    fused = awf({"p3": X, "p4": torch.full((1, 1, 1, 1), 8.0)})
    assert_values(fused["p3"], [0.75 * value + 0.25 * 8 for value in (1, 2, 3, 6)])
    assert_values(fused["p4"], [0.75 * (1 + 2 + 3 + 6) + 0.25 * 8])


@pytest.mark.parametrize(("level", "expected"), [("p4", [5 + 7 + 13 + 15] * 4), ("p5", [15])])
def test_awf_downsamples_by_max_pooling_if_configured(level, expected):
    awf = set_constant_weights(Awf({"p3": 1, "p4": 1, "p5": 1}, max_pool=True))
    assert_values(awf[level].resample["p3"](torch.arange(16.0).view(1, 1, 4, 4)), expected)


def test_awf_initial_mixture_weights_are_independent_of_input():
    awf, mixture_weights = Awf({"p3": 2, "p4": 4, "p5": 8}, own_share=0.8), []
    for level in awf.values():
        level.weigh.register_forward_hook(lambda _, __, logits: mixture_weights.append(logits.softmax(1)[0, :, -1, -1]))
    awf({f"p{3 + step}": 9 * torch.randn(2, 2 << step, 8 >> step, 8 >> step) for step in range(3)})
    assert_values(torch.stack(mixture_weights), [[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.1, 0.1, 0.8]])


def test_fold_batch_norms_preserves_output():
    torch.manual_seed(0)
    layer, x = ConvNorm(3, 8, 3), 5 * torch.randn(2, 3, 6, 6) + 2
    layer(x)
    expected = layer.eval()(x)
    fold_batch_norms(layer)
    assert isinstance(layer.norm, nn.Identity)
    torch.testing.assert_close(layer(x), expected)


def test_msau_applies_softmax_over_splits_per_channel_and_cell():
    values = [1.0, 2.0, 3.0, 4.0]
    msau = set_constant_weights(Msau(4, merge=False), 0.25)
    # On one cell each convolution is its center tap; SE halves a split, and so does the spatial branch.
    splits = [0.25 * value for value in values]
    weights = [math.exp(sigmoid(split / 2)) for split in splits]
    expected = [split * (weight / sum(weights)) ** 2 for split, weight in zip(splits, weights, strict=True)]
    assert_values(msau(torch.tensor(values).view(1, 4, 1, 1)), expected)


def test_msau_has_four_kernel_sizes_and_groups():
    assert [tuple(conv.weight.shape[1:3]) for conv in Msau(32).scales] == [(8, 3), (4, 5), (4, 7), (2, 9)]


def test_focus_preserves_every_pixel():
    focus = set_constant_weights(Focus(1))
    focus.conv = nn.Identity()
    assert sorted(focus(torch.arange(12.0).view(1, 3, 2, 2)).flatten().tolist()) == list(range(12))


@pytest.mark.parametrize(("transition", "block_output"), [(False, 2 * 3.0), (True, 0.5 * 2 * 3.0)])
def test_c3_merges_residual_path_and_bypass(transition, block_output):
    # Each half starts as 0.5 x (2 + 4) = 3. The empty block and its shortcut double that.
    body = set_constant_weights(C3(2, 2, 1, shortcut=True, transition=transition), 0.5)
    assert_values(body(torch.tensor([2.0, 4.0]).view(1, 2, 1, 1)), [0.5 * (block_output + 3)] * 2)


def test_decoupled_head_separates_branches_and_orders_priors_by_cell():
    kit = Kit(1, 1, None, None, None, None)
    head = set_constant_weights(
        DecoupledHead(kit, {"p3": 1}, num_classes=2, priors_per_cell=2, width=8, softmax=False), 0
    )
    branches = head["p3"]
    branches.reduce.conv.weight[0] = 1
    for features, gain in ((branches.box_features, 2), (branches.class_features, 3)):
        for layer in features:
            layer.conv.weight[0, 0, 1, 1] = gain
    branches.boxes.weight[:, 0, 0, 0] = torch.arange(10)
    branches.classes.weight[:, 0, 0, 0] = torch.arange(4)
    predictions = head({"p3": X})
    cells = (1, 2, 3, 6)
    assert_values(predictions.boxes, [[4 * x * k for k in (0, 1, 2, 3, 5, 6, 7, 8)] for x in cells])
    assert_values(predictions.objectness, [[4 * x * k for k in (4, 9)] for x in cells])
    assert_values(predictions.classes, [[9 * x * k for k in range(4)] for x in cells])
