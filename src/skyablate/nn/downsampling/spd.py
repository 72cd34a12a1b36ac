"""SPD-Conv (Sunkara and Luo, No More Strided Convolutions or Pooling, 2022, section 3)."""

from torch import Tensor

from skyablate.nn.layers import ConvNorm


class SpdConv(ConvNorm):
    """Moves each 2x2 patch into the channels (space-to-depth), then applies a convolution with a stride of 1."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3) -> None:
        if kernel_size < 1 or kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be a positive odd number, not {kernel_size}")
        super().__init__(4 * in_channels, out_channels, kernel_size)

    def forward(self, x: Tensor) -> Tensor:
        batch_size, channels, height, width = x.shape
        # One copy in channels-last format, whose gradient is one copy too.
        patches = x.permute(0, 2, 3, 1).reshape(batch_size, height // 2, 2, width // 2, 2 * channels).transpose(2, 3)
        return super().forward(patches.flatten(3).permute(0, 3, 1, 2))
