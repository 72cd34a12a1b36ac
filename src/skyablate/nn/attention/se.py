"""Squeeze-and-excitation (Hu et al., 2018, eq. 2-4), which LSA_YOLO calls SEM."""

from torch import Tensor, nn

from skyablate.nn.layers.channels_last import COLUMNS, ROWS, broadcast_channels_last, reduce_mean

# With fewer hidden units, all ReLUs are too often inactive at initialization, and the gate gets no gradient.
MIN_HIDDEN_UNITS = 8


def count_hidden_units(channels: int, reduction: int) -> int:
    """Return `channels` // `reduction`, or `MIN_HIDDEN_UNITS` if that is larger."""
    if reduction < 1:
        raise ValueError(f"reduction must be 1 or more, not {reduction}")
    return max(channels // reduction, MIN_HIDDEN_UNITS)


def build_excitation(channels: int, reduction: int) -> nn.Sequential:
    """Build the two-layer MLP of eq. 3, which maps channel statistics (..., channels) to logits of the same shape."""
    hidden_units = count_hidden_units(channels, reduction)
    return nn.Sequential(nn.Linear(channels, hidden_units), nn.ReLU(), nn.Linear(hidden_units, channels))


class SqueezeExcitation(nn.Module):
    """Gates each channel by a function of all channels' means."""

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        self.excite = build_excitation(channels, reduction)

    def compute_logits(self, x: Tensor) -> Tensor:
        """Return the gate logits (batch, channels, 1, 1) for `x` (batch, channels, h, w)."""
        return self.excite(reduce_mean(x, ROWS, COLUMNS).flatten(1))[..., None, None]

    def forward(self, x: Tensor) -> Tensor:
        return x * broadcast_channels_last(self.compute_logits(x).sigmoid(), x)
