"""Partial self-attention (Wang et al., YOLOv10, 2024, section 3.2), which YOLO11 and YOLO26 use as C2PSA."""

from torch import Tensor, nn

from skyablate.nn.layers.channels_last import concatenate, split_halves
from skyablate.nn.layers.conv_norm import ConvNorm

HEAD_CHANNELS = 64


class SelfAttention(nn.Module):
    """Multi-head attention over all cells, plus a depthwise convolution of the values as the position encoding.

    Queries and keys have half as many channels as values. Preserves the shape (batch, channels, h, w).
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        head_counts = range(1, max(channels // HEAD_CHANNELS, 1) + 1)
        self.head_count = max(count for count in head_counts if channels % count == 0)
        self.value_size = channels // self.head_count
        self.key_size = self.value_size // 2
        self.qkv = ConvNorm(channels, channels + 2 * self.head_count * self.key_size, linear=True)
        self.position = ConvNorm(channels, channels, 3, groups=channels, linear=True)
        self.project = ConvNorm(channels, channels, linear=True)

    def forward(self, x: Tensor) -> Tensor:
        batch_size, channels, height, width = x.shape
        sizes = [self.key_size, self.key_size, self.value_size]
        tokens = self.qkv(x).permute(0, 2, 3, 1).reshape(batch_size, -1, self.head_count, sum(sizes))
        queries, keys, values = tokens.transpose(1, 2).split(sizes, dim=3)

        def to_feature_map(heads: Tensor) -> Tensor:
            return heads.transpose(1, 2).reshape(batch_size, height, width, channels).contiguous().permute(0, 3, 1, 2)

        # torch's fused attention has no CPU kernel for keys and values of different sizes.
        weights = ((queries * self.key_size**-0.5) @ keys.transpose(2, 3)).softmax(dim=3)
        return self.project(to_feature_map(weights @ values) + self.position(to_feature_map(values)))


class TransformerBlock(nn.Module):
    """Self-attention, then two 1x1 convolutions, each with a shortcut. Preserves the shape."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.self_attention = SelfAttention(channels)
        self.feed_forward = nn.Sequential(
            ConvNorm(channels, 2 * channels), ConvNorm(2 * channels, channels, linear=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.self_attention(x)
        return x + self.feed_forward(x)


class C2Psa(nn.Module):
    """Passes half of the channels through `depth` transformer blocks, and the rest around them. Preserves the shape."""

    def __init__(self, channels: int, depth: int) -> None:
        super().__init__()
        self.enter = ConvNorm(channels, channels)
        self.blocks = nn.Sequential(*(TransformerBlock(channels // 2) for _ in range(depth)))
        self.merge = ConvNorm(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        bypass, x = split_halves(self.enter(x))
        return self.merge(concatenate([bypass, self.blocks(x)]))
