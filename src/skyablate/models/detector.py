"""The complete network."""

import torch
from torch import Tensor, nn

from skyablate.detection.assigner import Assigner
from skyablate.structures import Predictions


class Detector(nn.Module):
    """Maps images to raw predictions. The assigner is a submodule so that its anchors are saved with the weights."""

    def __init__(
        self, backbone: nn.Module, neck: nn.Module, refine: nn.Module, head: nn.Module, assigner: Assigner, stride: int
    ) -> None:
        super().__init__()
        self.backbone, self.neck, self.refine, self.head = backbone, neck, refine, head
        self.assigner, self.stride = assigner, stride

    def forward(self, images: Tensor) -> Predictions:
        """Predict from RGB `images` (batch, 3, height, width) in [0, 1], whose sides are multiples of `stride`."""
        return self.head(self.refine(self.neck(self.backbone(images))))


def to_network_input(pixels: Tensor) -> Tensor:
    """Convert uint8 `pixels` (batch, height, width, 3) to the input of `Detector`, in channels-last format."""
    return pixels.permute(0, 3, 1, 2).to(torch.float32).div_(255)
