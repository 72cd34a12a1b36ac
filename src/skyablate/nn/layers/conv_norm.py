"""Convolution, batch norm and activation: the basic layer of YOLOv5."""

from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from skyablate.nn.kernels.norm_activation import apply_norm_activation


class ConvNorm(nn.Module):
    """Maps (batch, in_channels, h, w) to (batch, out_channels, h / stride, w / stride). `linear` omits the SiLU."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        groups: int = 1,
        *,
        linear: bool = False,
    ) -> None:
        super().__init__()
        padding = (kernel_size - 1) // 2
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=False)
        self.norm: nn.Module = build_batch_norm(out_channels)
        self.activation: nn.Module = nn.Identity() if linear else nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        return apply_norm_activation(self.conv(x), self.norm, self.activation)


def build_batch_norm(channels: int) -> nn.BatchNorm2d:
    """Build a batch norm with the `eps` and `momentum` of YOLOv5's recipe."""
    return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)


def fold_batch_norms(model: nn.Module) -> None:
    """Merge the batch norm of each `ConvNorm` into its convolution, in place. `model` must be in eval mode."""
    for module in list(model.modules()):
        if isinstance(module, ConvNorm) and isinstance(module.norm, nn.BatchNorm2d):
            module.conv = fuse_conv_bn_eval(module.conv, module.norm)
            module.norm = nn.Identity()
