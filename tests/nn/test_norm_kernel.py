import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from skyablate.nn.kernels.norm_activation import apply_norm_activation
from support import OperationRecorder

ACTIVATIONS = [nn.SiLU(), nn.Mish(), nn.LeakyReLU(0.1), nn.ReLU(), nn.Identity()]
# One cell more than a row; rows that end inside a block; several blocks; more channels than ROW_LENGTH.
SHAPES = [(1, 4, 43, 3), (2, 24, 5, 7), (3, 33, 40, 21), (2, 640, 3, 2)]


def make_norm(channels):
    norm = nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)
    nn.init.normal_(norm.weight, std=3), nn.init.normal_(norm.bias)
    return norm


def run_layer(layer, norm, x, gradient):
    """Return the output, the gradients of `x` and of the norm's parameters, and the norm's buffers."""
    x = x.clone().requires_grad_()
    y = layer(x)
    gradients = torch.autograd.grad(y, [x, norm.weight, norm.bias], gradient.to(y.dtype))
    return [y.detach(), *gradients, *norm.buffers()]


def pair_with_reference(x, activation):
    norm, gradient = make_norm(x.shape[1]), torch.randn(x.shape).to(x.dtype)
    reference = copy.deepcopy(norm).double()
    with OperationRecorder() as operations:
        actual = run_layer(lambda x: apply_norm_activation(x, norm, activation), norm, x, gradient)
    assert "native_batch_norm" not in operations.names
    return zip(actual, run_layer(lambda x: activation(reference(x)), reference, x.double(), gradient), strict=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_norm_kernel_outputs_gradients_and_statistics_equal_float64_torch(activation, dtype, tolerance):
    torch.manual_seed(0)
    for shape in SHAPES:
        for actual, expected in pair_with_reference((torch.randn(shape) * 2 + 1).to(dtype), activation):
            assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


def test_batch_norm_variance_is_stable_with_large_mean():
    torch.manual_seed(0)
    for actual, expected in pair_with_reference(torch.randn(4, 8, 30, 30) + 5000, nn.SiLU()):
        assert (actual - expected).abs().max() <= 1e-3 * expected.abs().max()


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_norm_kernel_propagates_nan_and_stays_finite_for_large_values(activation, dtype):
    x, norm = torch.randn(2, 2, 9, 9).to(dtype), make_norm(2)
    x[1, 0, 4, 4] = torch.nan
    nn.init.constant_(norm.weight, 1e6)
    y, gradient, *_ = run_layer(lambda x: apply_norm_activation(x, norm, activation), norm, x, torch.ones_like(x))
    assert y[:, 0].isnan().all()
    assert y[:, 1].isfinite().all() and gradient[:, 1].isfinite().all()


def test_norm_kernel_is_independent_of_thread_count_and_preserves_it():
    thread_count, x, norm, results = torch.get_num_threads(), torch.randn(4, 16, 64, 64), make_norm(16), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            results.append(run_layer(lambda x: apply_norm_activation(x, norm, nn.SiLU()), norm, x, x)[:4])
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(thread_count)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    ("norm", "activation"),
    [(make_norm(4).eval(), nn.SiLU()), (make_norm(4), nn.Tanh()), (nn.GroupNorm(2, 4), nn.SiLU())],
)
def test_apply_norm_activation_falls_back_to_torch_for_unsupported_layers(norm, activation):
    x = torch.randn(2, 4, 5, 5, requires_grad=True)
    assert torch.equal(apply_norm_activation(x, norm, activation), activation(norm(x)))


NUMBA_CONFIG_SCRIPT = """
import numba
initial_config = numba.config.CACHE_DIR, list(numba.config.THREADING_LAYER_PRIORITY)
from skyablate.nn.kernels import jit, norm_activation
jit.start_thread_pool()
assert (numba.config.CACHE_DIR, numba.config.THREADING_LAYER_PRIORITY) == initial_config
print(norm_activation._sum_moments.stats.cache_path)
"""


@pytest.mark.slow
def test_jit_uses_cache_directory_without_changing_numba_config(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment["SKYABLATE_CACHE"] = str(tmp_path)
    cache_path = subprocess.check_output([sys.executable, "-c", NUMBA_CONFIG_SCRIPT], env=environment, text=True)
    assert cache_path.startswith(str(tmp_path / "kernels"))
