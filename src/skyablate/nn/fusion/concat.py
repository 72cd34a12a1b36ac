"""YOLOv5's fusion."""

from collections.abc import Sequence

from torch import Tensor, nn

from skyablate.nn.layers.channels_last import concatenate


class Concat(nn.Module):
    def __init__(self, in_channels: Sequence[int]) -> None:
        super().__init__()
        self.channels = sum(in_channels)

    def forward(self, feature_maps: list[Tensor]) -> Tensor:
        return concatenate(feature_maps)
