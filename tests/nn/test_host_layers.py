"""The resampling options and the self-attention, against torch's own operators."""

import pytest
import torch
from torch.nn import functional as F

from skyablate.nn.downsampling import SpdConv
from skyablate.nn.layers.self_attention import SelfAttention
from skyablate.nn.upsampling import Bilinear, DySample
from support import build_test_detector


@pytest.mark.parametrize(("channels", "height", "width"), [(8, 5, 7), (6, 1, 3)])
def test_dysample_equals_grid_sample_with_its_gradient(channels, height, width):
    torch.manual_seed(0)
    layer, x = DySample(channels), torch.randn(2, channels, height, width, requires_grad=True)
    torch.nn.init.normal_(layer.offset.weight)
    offsets = F.pixel_shuffle(layer.offset(x), 2).view(2, 2, layer.groups, 2 * height, 2 * width) / 4
    grid = F.affine_grid(torch.eye(2, 3)[None], (1, 1, 2 * height, 2 * width), align_corners=False)
    grid = grid + 2 * offsets.permute(0, 2, 3, 4, 1).flatten(0, 1) / torch.tensor([width, height])
    groups = x.view(2 * layer.groups, -1, height, width)
    expected = F.grid_sample(groups, grid, padding_mode="border", align_corners=False).view(
        2, channels, *grid.shape[1:3]
    )
    results = [(y, torch.autograd.grad(y.square().sum(), [x, layer.offset.weight])) for y in (layer(x), expected)]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_dysample_without_offsets_is_bilinear():
    layer, x = DySample(8), torch.randn(1, 8, 3, 4)
    torch.nn.init.zeros_(layer.offset.weight)
    torch.testing.assert_close(layer(x), Bilinear(8)(x))


def test_spd_conv_convolves_every_pixel_of_each_patch():
    layer, x = SpdConv(3, 8).eval(), torch.randn(2, 3, 6, 10)
    patches = torch.cat([x[..., row::2, column::2] for row in (0, 1) for column in (0, 1)], dim=1)
    torch.testing.assert_close(layer(x), F.silu(layer.norm(layer.conv(patches))))


def test_self_attention_equals_scaled_dot_product_attention_per_head():
    layer, x = SelfAttention(128).eval(), 5 * torch.randn(2, 128, 3, 4)
    queries, keys, values = layer.qkv(x).reshape(2, 2, 128, 12).mT.split([32, 32, 64], dim=3)
    attended = F.scaled_dot_product_attention(queries, keys, values).mT.reshape(x.shape)
    torch.testing.assert_close(layer(x), layer.project(attended + layer.position(values.mT.reshape(x.shape))))


@pytest.mark.parametrize("neck", ["pan", "light", "tiny_fpn"])
def test_resampling_options_replace_every_resampling_layer(neck):
    detector = build_test_detector(f"neck={neck}", "upsample=dysample", "downsample=spd")
    assert sum(isinstance(module, DySample) for module in detector.modules()) == 2
    strided = [name for name, module in detector.named_modules() if getattr(module, "stride", None) == (2, 2)]
    assert strided == ["backbone.stem.conv"]


def test_dysample_leaves_the_other_initial_weights_unchanged():
    expected, actual = (
        build_test_detector("neck=aff", f"upsample={name}").state_dict() for name in ("nearest", "dysample")
    )
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []
