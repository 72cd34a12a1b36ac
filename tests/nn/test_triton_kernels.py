"""The Triton kernels without a GPU. Triton selects its interpreter when it is imported, so they run in a subprocess."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import copy, torch
from torch import nn
from skyablate.nn.kernels import triton_norm_activation as kernels
from skyablate.nn.kernels.activations import get_activation_spec

kernels.MAX_CHUNKS = 4  # so that a small map has several tiles per chunk
torch.manual_seed(0)
for activation, channels in [(nn.SiLU(), 24), (nn.Mish(), 80), (nn.LeakyReLU(0.1), 3)]:
    x = (3 * torch.randn(2, 13, 9, channels) + 5).permute(0, 3, 1, 2).requires_grad_()
    grad_y = torch.randn(2, 13, 9, 2 * channels).permute(0, 3, 1, 2)[:, channels:]
    norm = nn.BatchNorm2d(channels)
    norm.weight.data.normal_(), norm.bias.data.normal_()
    reference = copy.deepcopy(norm)
    y = kernels.TritonNormActivation.apply(x, norm.weight, norm.bias, norm, *get_activation_spec(activation))
    actual, expected = (
        [output, *torch.autograd.grad(output, [x, *layer.parameters()], grad_y), *layer.buffers()]
        for output, layer in [(y, norm), (activation(reference(x)), reference)]
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
"""


@pytest.mark.slow
def test_triton_norm_activation_matches_torch_in_the_interpreter():
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    process = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
