"""Nearest-neighbor upsampling, as in FPN (Lin et al., 2017, section 3)."""

from torch import nn


class Nearest(nn.Upsample):
    """Repeats each cell 2x2 times."""

    def __init__(self, channels: int) -> None:
        super().__init__(scale_factor=2.0, mode="nearest")
