"""ECAM, the spatial location attention of LSA_YOLO (eq. 4-6).

Deviation: the paper applies dilated 3x3 kernels to strips one cell wide, where only three taps overlap the input, so
the kernels here are 1-D. Assumption: rows and columns have separate weights. The paper does not say whether the
convolutions are depthwise or dense, so `depthwise` selects that.
"""

import torch
from torch import Tensor, nn

from skyablate.nn.layers import build_batch_norm
from skyablate.nn.layers.channels_last import COLUMNS, ROWS, broadcast_channels_last, reduce_mean

DILATIONS = (1, 3, 5)


class StripContext(nn.Module):
    """Eq. 6 and its batch norm, on a strip of shape (batch, channels, 1, length)."""

    def __init__(self, channels: int, depthwise: bool) -> None:
        super().__init__()
        groups = channels if depthwise else 1
        self.branches = nn.ModuleList(
            nn.Conv2d(
                channels, channels, (1, 3), padding=(0, dilation), dilation=(1, dilation), groups=groups, bias=False
            )
            for dilation in DILATIONS
        )
        self.norm = build_batch_norm(channels)

    def forward(self, strip: Tensor) -> Tensor:
        first, *rest = (branch(strip) for branch in self.branches)
        # On a CPU, torch's batch norm gives a wrong gradient for a channels-first strip with a channels-last gradient.
        return self.norm((sum(rest, first) / len(self.branches)).contiguous(memory_format=torch.channels_last))


class Ecam(nn.Module):
    """One gate for each row and one for each column of every channel."""

    def __init__(self, channels: int, depthwise: bool = True) -> None:
        super().__init__()
        self.rows = StripContext(channels, depthwise)
        self.columns = StripContext(channels, depthwise)

    def compute_logits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the row logits (batch, channels, h, 1) and column logits (batch, channels, 1, w) for `x`."""
        rows = self.rows(reduce_mean(x, COLUMNS).transpose(2, 3)).transpose(2, 3)
        return rows, self.columns(reduce_mean(x, ROWS))

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = self.compute_logits(x)
        return x * broadcast_channels_last(rows.sigmoid(), x) * broadcast_channels_last(columns.sigmoid(), x)
