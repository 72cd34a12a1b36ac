"""The heads of YOLOv8, YOLO11 and YOLO26, which predict the distances from a cell's center to a box's four sides."""

import math

import torch
from torch import Tensor, nn

from skyablate.models.heads import flatten_priors, get_grid_sizes
from skyablate.models.kit import Kit
from skyablate.nn.layers import ConvNorm
from skyablate.structures import Channels, Predictions, Pyramid, get_stride

INITIAL_BOX_BIAS = 2.0
INITIAL_OBJECT_COUNT = 5  # per 640x640 image and level
MIN_BOX_WIDTH = 16
MAX_CLASS_COUNT_WIDTH = 100


class DistanceBranches(nn.Module):
    """One level's box branch and class branch, each of two 3x3 layers and a 1x1 output convolution."""

    def __init__(
        self, level: str, in_channels: int, finest_channels: int, box_size: int, num_classes: int, depthwise: bool
    ) -> None:
        super().__init__()
        box_width = max(MIN_BOX_WIDTH, finest_channels // 4, box_size)
        class_width = max(finest_channels, min(num_classes, MAX_CLASS_COUNT_WIDTH))

        def build_class_layer(channels: int) -> nn.Module:
            if not depthwise:
                return ConvNorm(channels, class_width, 3)
            return nn.Sequential(ConvNorm(channels, channels, 3, groups=channels), ConvNorm(channels, class_width))

        box_output, class_output = nn.Conv2d(box_width, box_size, 1), nn.Conv2d(class_width, num_classes, 1)
        nn.init.constant_(box_output.get_parameter("bias"), INITIAL_BOX_BIAS)
        prior = INITIAL_OBJECT_COUNT / num_classes / (640 / get_stride(level)) ** 2
        nn.init.constant_(class_output.get_parameter("bias"), math.log(prior))
        self.boxes = nn.Sequential(ConvNorm(in_channels, box_width, 3), ConvNorm(box_width, box_width, 3), box_output)
        self.classes = nn.Sequential(build_class_layer(in_channels), build_class_layer(class_width), class_output)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.boxes(x), self.classes(x)


class DistanceHead(nn.Module):
    """Predicts distances in strides, and class scores without objectness (Tian et al., FCOS, 2019, eq. 1).

    With `bins`, a distance is the mean of a distribution over 0 to `bins` - 1 (Li et al., Generalized Focal Loss, 2020,
    eq. 5). `depthwise` makes the 3x3 layers of the class branch depthwise separable.

    `one_to_one` adds a second set of branches, which learns one box per object from detached features and needs no NMS
    (Wang et al., YOLOv10, 2024, section 3.1). In eval mode only one set runs, which `uses_nms` selects.
    """

    def __init__(
        self,
        kit: Kit,
        channels: Channels,
        num_classes: int,
        priors_per_cell: int,
        bins: int | None,
        depthwise: bool,
        one_to_one: bool = False,
    ) -> None:
        super().__init__()
        if priors_per_cell != 1:
            raise ValueError(f"it predicts one box per cell, not {priors_per_cell}. Select assigner=task_aligned")
        if bins is not None and bins < 2:
            raise ValueError(f"bins must be null or at least 2, not {bins}")
        self.num_classes, self.box_size, self.uses_nms = num_classes, 4 * (bins or 1), not one_to_one
        arguments = next(iter(channels.values())), self.box_size, num_classes, depthwise

        def build_branches() -> nn.ModuleDict:
            return nn.ModuleDict({level: DistanceBranches(level, channels[level], *arguments) for level in channels})

        self.one_to_many = build_branches()
        self.one_to_one = build_branches() if one_to_one else None
        # A frozen parameter instead of a buffer, because the published parameter counts include it.
        self.bin_values = nn.Parameter(torch.arange(float(bins)), requires_grad=False) if bins else None

    def forward(self, pyramid: Pyramid) -> Predictions:
        if self.one_to_one is None or (self.uses_nms and not self.training):
            return self._predict(self.one_to_many, pyramid)
        # In eval mode, activation maps need the gradient.
        features = {level: x.detach() for level, x in pyramid.items()} if self.training else pyramid
        predictions = self._predict(self.one_to_one, features)
        auxiliary = self._predict(self.one_to_many, pyramid) if self.training else None
        return predictions._replace(is_one_to_one=True, auxiliary=auxiliary)

    def _predict(self, branches: nn.ModuleDict, pyramid: Pyramid) -> Predictions:
        box_maps, class_maps = zip(*(layers(pyramid[level]) for level, layers in branches.items()), strict=True)
        boxes, class_logits = flatten_priors(box_maps, self.box_size), flatten_priors(class_maps, self.num_classes)
        box_logits = None
        if self.bin_values is not None:
            box_logits = boxes.reshape(boxes.shape[0], -1, 4, self.box_size // 4)
            boxes = (box_logits.float().softmax(dim=-1) * self.bin_values).sum(dim=-1)
        return Predictions(boxes, None, class_logits, get_grid_sizes(pyramid), False, box_logits, has_distances=True)
