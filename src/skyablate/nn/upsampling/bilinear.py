"""Bilinear upsampling, as in FCN (Long et al., 2015, section 3.3)."""

from torch import nn


class Bilinear(nn.Upsample):
    """Interpolates between the centers of the four nearest cells, and repeats the border."""

    def __init__(self, channels: int) -> None:
        super().__init__(scale_factor=2.0, mode="bilinear", align_corners=False)
