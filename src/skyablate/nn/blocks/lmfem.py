"""LM-fem, the multi-scale feature extraction module of LSA_YOLO (eq. 2).

The quarter of the channels per branch and the 5x5 pools are the factors of eq. 2. Assumption: each convolution has a
batch norm and an activation.
"""

from torch import Tensor, nn

from skyablate.nn.kernels.norm_activation import apply_norm_activation
from skyablate.nn.kernels.window_pooling import SeparableAvgPool2d, SeparableMaxPool2d
from skyablate.nn.layers import ConvNorm, build_batch_norm
from skyablate.nn.layers.channels_last import concatenate


class LmFem(nn.Module):
    """Max pool + 1x1, average pool + 1x1, 3x3 and 1x1 in parallel, concatenated."""

    def __init__(self, channels: int, window: int = 5) -> None:
        super().__init__()
        if window < 1 or window % 2 == 0:
            raise ValueError(f"window must be a positive odd number, not {window}")
        branch_channels = channels // 4
        self.texture = nn.Sequential(SeparableMaxPool2d(window), ConvNorm(channels, branch_channels))
        # Averaging and a 1x1 convolution commute, and in this order only a quarter of the channels is pooled.
        self.background = nn.Sequential(
            nn.Conv2d(channels, branch_channels, 1, bias=False),
            SeparableAvgPool2d(window),
            build_batch_norm(branch_channels),
            nn.SiLU(),
        )
        self.local = ConvNorm(channels, branch_channels, 3)
        self.point = ConvNorm(channels, channels - 3 * branch_channels)

    def forward(self, x: Tensor) -> Tensor:
        conv, pool, norm, activation = self.background
        background = apply_norm_activation(pool(conv(x)), norm, activation)
        return concatenate([self.texture(x), background, self.local(x), self.point(x)])
