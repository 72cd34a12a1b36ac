"""AFF, the adaptive feature fusion of LSA_YOLO (eq. 7, 8).

Assumption: the reduction is 16, and the residual spans the two 1x1 convolutions. The paper does not say whether the 3x3
convolution is depthwise or dense, so `depthwise` selects that.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from skyablate.nn.attention.se import build_excitation
from skyablate.nn.layers.channels_last import (
    COLUMNS,
    ROWS,
    broadcast_channels_last,
    concatenate,
    reduce_max,
    reduce_mean,
)


class Aff(nn.Module):
    """Concatenates, then gates each channel of the result."""

    def __init__(self, in_channels: Sequence[int], reduction: int = 16, depthwise: bool = True) -> None:
        super().__init__()
        self.channels = sum(in_channels)
        self.enhance = nn.Conv2d(self.channels, self.channels, 3, padding=1, groups=self.channels if depthwise else 1)
        self.excite = build_excitation(self.channels, reduction)

    def compute_gate(self, x: Tensor) -> Tensor:
        """Return the paper's A (batch, channels, 1, 1) for the concatenation `x` (batch, channels, h, w)."""
        enhanced = self.enhance(x)
        pooled = (reduce_max(enhanced, ROWS, COLUMNS) + reduce_mean(enhanced, ROWS, COLUMNS)).flatten(1) / 2
        return (pooled + self.excite(pooled)).sigmoid()[..., None, None]

    def forward(self, feature_maps: list[Tensor]) -> Tensor:
        x = concatenate(feature_maps)
        return x * broadcast_channels_last(self.compute_gate(x), x)
