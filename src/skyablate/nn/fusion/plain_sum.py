"""FPN's fusion (Lin et al., 2017)."""

from collections.abc import Sequence

from torch import Tensor, nn

from skyablate.nn.layers import ConvNorm


class Sum(nn.Module):
    """Adds the feature maps, after a 1x1 convolution has projected each narrower one to `max(in_channels)`."""

    def __init__(self, in_channels: Sequence[int]) -> None:
        super().__init__()
        self.channels = max(in_channels)
        self.widen = nn.ModuleList(
            nn.Identity() if width == self.channels else ConvNorm(width, self.channels) for width in in_channels
        )

    def forward(self, feature_maps: list[Tensor]) -> Tensor:
        first, *rest = (project(x) for project, x in zip(self.widen, feature_maps, strict=True))
        return sum(rest, first)
