import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from skyablate.errors import SkyablateError
from skyablate.evaluation.profiling import count_flops


class Attention(nn.Module):
    def forward(self, x):
        return scaled_dot_product_attention(x, x, x)


def test_count_flops_of_convolution():
    convolution = nn.Conv2d(3, 16, 3, padding=1, bias=False)
    assert count_flops(convolution, torch.zeros(1, 3, 32, 32))["total"] == 884_736


def test_count_flops_of_attention():
    assert count_flops(Attention(), torch.zeros(1, 2, 64, 16))["total"] == 524_288


def test_count_flops_includes_fused_transformer_layer():
    layer = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).eval().requires_grad_(False)
    assert count_flops(layer, torch.zeros(1, 64, 32))["total"] == 524_288 + 6 * (2 * 64 * 32 * 32)


def test_count_flops_raises_without_countable_operations():
    with pytest.raises(SkyablateError, match="could be counted"):
        count_flops(nn.ReLU(), torch.zeros(3))
