import pytest
import torch
from torch import nn

from skyablate.nn.kernels.window_pooling import SeparableAvgPool2d, SeparableMaxPool2d
from skyablate.nn.layers.channels_last import CHANNELS, COLUMNS, ROWS, broadcast_channels_last, reduce_max, reduce_mean
from support import OperationRecorder

SHAPES = [(2, 5, 9, 11), (1, 40, 1, 2), (3, 1, 4, 1)]
DTYPES = [(torch.float32, 1e-6), (torch.bfloat16, 2e-2)]


def assert_equals_reference(layer, reference, x, tolerance):
    """Compare the output and the input gradient of `layer` with those of `reference` in float64."""
    results, gradient = [], torch.randn(reference(x).shape).to(x.dtype)
    for function, dtype in ((layer, x.dtype), (reference, torch.float64)):
        y = function(leaf := x.to(dtype).detach().requires_grad_())
        results.append((y, *torch.autograd.grad(y, leaf, gradient.to(dtype))))
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


def make_tied_values(shape, dtype):
    return torch.randint(-9, -1, shape).to(dtype)


@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
@pytest.mark.parametrize(
    ("layer", "reference"), [(SeparableMaxPool2d, nn.MaxPool2d), (SeparableAvgPool2d, nn.AvgPool2d)]
)
def test_separable_pooling_values_and_gradients_equal_torch(layer, reference, dtype, tolerance):
    torch.manual_seed(0)
    for shape in SHAPES:
        for kernel_size in (1, 3, 5, 13):
            assert_equals_reference(
                layer(kernel_size),
                reference(kernel_size, 1, kernel_size // 2),
                make_tied_values(shape, dtype),
                tolerance,
            )
    with OperationRecorder() as operations:
        layer(5)(torch.zeros(1, 1, 5, 5, requires_grad=True))
    assert not [name for name in operations.names if "pool" in name]


def test_separable_max_pool_propagates_nan():
    x = torch.zeros(1, 1, 9, 9)
    x[..., 4, 4] = torch.nan
    assert SeparableMaxPool2d(3)(x.requires_grad_()).isnan().sum() == 9


@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
@pytest.mark.parametrize(("layer", "reference"), [(reduce_max, torch.amax), (reduce_mean, torch.mean)])
@pytest.mark.parametrize(("axes", "dimensions"), [((ROWS, COLUMNS), (2, 3)), ((COLUMNS,), 3), ((CHANNELS,), 1)])
def test_reduction_values_and_gradients_equal_torch(layer, reference, axes, dimensions, dtype, tolerance):
    torch.manual_seed(0)
    for shape in SHAPES:
        x = make_tied_values(shape, dtype)
        assert_equals_reference(
            lambda x: layer(x, *axes), lambda x: reference(x, dimensions, keepdim=True), x, tolerance
        )


@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
@pytest.mark.parametrize(
    "shape", [(2, 5, 1, 1), (2, 5, 9, 1), (2, 5, 1, 11), (2, 1, 9, 11), (1, 5, 1, 1), (2, 5, 9, 11)]
)
def test_broadcast_channels_last_gradient_equals_expand(shape, dtype, tolerance):
    torch.manual_seed(0)
    feature_map = torch.empty(2, 5, 9, 11)
    assert_equals_reference(
        lambda x: broadcast_channels_last(x, feature_map),
        lambda x: x.expand_as(feature_map),
        torch.randn(shape).to(dtype),
        tolerance,
    )
