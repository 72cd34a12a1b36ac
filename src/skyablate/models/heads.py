"""The `head` group.

Contract: `Head(kit, channels, num_classes, priors_per_cell, **options)` receives the `Kit`, the neck's `Channels`, the
class count and the assigner's prior count per cell. `forward(pyramid)` takes the neck's `Pyramid` and returns
`Predictions`: raw boxes (batch, priors, 4) for the assigner to decode, class logits (batch, priors, num_classes),
objectness logits (batch, priors) or None, and the grid size of each level.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from skyablate.detection.box_distribution import compute_expectation, make_bin_values
from skyablate.models.kit import Kit
from skyablate.nn.layers import ConvNorm
from skyablate.structures import Channels, Predictions, Pyramid, get_stride

BOX_OBJECTNESS_SIZE = 5
INITIAL_SCORE = 0.01


def _init_prior_biases(objectness_bias: Tensor, class_bias: Tensor, level: str) -> None:
    """Add the prior log-odds of YOLOv5's recipe (Jocher et al., 2020) to both biases, in place.

    The priors are 8 objects per 640x640 image at the stride of `level`, and 0.6 / (num_classes - 1) per class. They
    save the early steps that would otherwise learn that most cells are background.
    """
    objectness_bias += math.log(8 / (640 / get_stride(level)) ** 2)
    class_bias += math.log(0.6 / (class_bias.shape[-1] - 0.99999))


def _view_bias_by_prior(conv: nn.Conv2d, priors_per_cell: int) -> Tensor:
    assert conv.bias is not None
    return conv.bias.detach().view(priors_per_cell, -1)


def flatten_priors(outputs: Sequence[Tensor], value_count: int) -> Tensor:
    """Concatenate `outputs` of shape (batch, priors_per_cell x value_count, h, w) to (batch, priors, value_count)."""
    # Channels-last memory is already in prior order, so the reshape does not copy.
    return torch.cat([x.permute(0, 2, 3, 1).reshape(x.shape[0], -1, value_count) for x in outputs], dim=1)


def get_grid_sizes(pyramid: Pyramid) -> tuple[tuple[int, int], ...]:
    return tuple((x.shape[2], x.shape[3]) for x in pyramid.values())


class CoupledHead(nn.ModuleDict):
    """YOLOv5's head: one 1x1 convolution per level predicts boxes, objectness and classes."""

    def __init__(self, kit: Kit, channels: Channels, num_classes: int, priors_per_cell: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        for level, in_channels in channels.items():
            self[level] = conv = nn.Conv2d(in_channels, priors_per_cell * (BOX_OBJECTNESS_SIZE + num_classes), 1)
            bias = _view_bias_by_prior(conv, priors_per_cell)
            _init_prior_biases(bias[:, 4], bias[:, 5:], level)

    def forward(self, pyramid: Pyramid) -> Predictions:
        outputs = [conv(pyramid[level]) for level, conv in self.items()]
        values = flatten_priors(outputs, BOX_OBJECTNESS_SIZE + self.num_classes)
        boxes, objectness, class_logits = values.split([4, 1, self.num_classes], dim=2)
        return Predictions(boxes, objectness.flatten(1), class_logits, get_grid_sizes(pyramid))


class DecoupledBranches(nn.Module):
    def __init__(self, level: str, in_channels: int, width: int, num_classes: int, priors_per_cell: int) -> None:
        super().__init__()
        self.reduce = ConvNorm(in_channels, width)
        self.box_features = nn.Sequential(ConvNorm(width, width, 3), ConvNorm(width, width, 3))
        self.class_features = nn.Sequential(ConvNorm(width, width, 3), ConvNorm(width, width, 3))
        self.boxes = nn.Conv2d(width, priors_per_cell * BOX_OBJECTNESS_SIZE, 1)
        self.classes = nn.Conv2d(width, priors_per_cell * num_classes, 1)
        box_bias, class_bias = (_view_bias_by_prior(conv, priors_per_cell) for conv in (self.boxes, self.classes))
        _init_prior_biases(box_bias[:, 4], class_bias, level)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.reduce(x)
        return self.boxes(self.box_features(x)), self.classes(self.class_features(x))


class DecoupledHead(nn.ModuleDict):
    """YOLOX's head (Ge et al., 2021, figure 2): a 1x1 reduction, then a class branch and a box and objectness branch.

    With `softmax`, the classes are mutually exclusive, as in CSPBiA-YOLO.
    """

    def __init__(
        self, kit: Kit, channels: Channels, num_classes: int, priors_per_cell: int, width: int, softmax: bool
    ) -> None:
        super().__init__()
        self.num_classes, self.softmax = num_classes, softmax
        for level, in_channels in channels.items():
            self[level] = DecoupledBranches(level, in_channels, kit.scale_channels(width), num_classes, priors_per_cell)

    def forward(self, pyramid: Pyramid) -> Predictions:
        box_maps, class_maps = zip(*(branches(pyramid[level]) for level, branches in self.items()), strict=True)
        boxes, objectness = flatten_priors(box_maps, BOX_OBJECTNESS_SIZE).split([4, 1], dim=2)
        class_logits = flatten_priors(class_maps, self.num_classes)
        return Predictions(boxes, objectness.flatten(1), class_logits, get_grid_sizes(pyramid), self.softmax)


class AnchorFreeHead(nn.ModuleDict):
    """Applies `depth` 3x3 convolutions per level, then predicts boxes and class scores without objectness.

    A class score also estimates the box's IoU (Li et al., Generalized Focal Loss, 2020). With `bins`, each of the four
    box values is the mean of a distribution over that number of bins.
    """

    def __init__(
        self, kit: Kit, channels: Channels, num_classes: int, priors_per_cell: int, depth: int, bins: int | None = None
    ) -> None:
        super().__init__()
        if bins is not None and bins < 2:
            raise ValueError(f"bins must be null or at least 2, not {bins}")
        self.num_classes, self.bin_count, self.box_size = num_classes, bins, 4 * (bins or 1)
        for level, in_channels in channels.items():
            output = nn.Conv2d(in_channels, priors_per_cell * (self.box_size + num_classes), 1)
            nn.init.normal_(output.weight, std=0.01)
            bias = _view_bias_by_prior(output, priors_per_cell)
            # Each distribution is initialized to the standard normal.
            bias[:, : self.box_size] = (-(make_bin_values(bins) ** 2) / 2).repeat(4) if bins else 0
            bias[:, self.box_size :] = math.log(INITIAL_SCORE / (1 - INITIAL_SCORE))
            features = nn.Sequential(*(ConvNorm(in_channels, in_channels, 3) for _ in range(depth)))
            self[level] = nn.Sequential(OrderedDict(features=features, output=output))

    def forward(self, pyramid: Pyramid) -> Predictions:
        outputs, grids = [layers(pyramid[level]) for level, layers in self.items()], get_grid_sizes(pyramid)
        values = flatten_priors(outputs, self.box_size + self.num_classes)
        boxes, class_logits = values.split([self.box_size, self.num_classes], dim=2)
        if not self.bin_count:
            return Predictions(boxes, None, class_logits, grids)
        box_logits = boxes.reshape(boxes.shape[0], -1, 4, self.bin_count)
        return Predictions(compute_expectation(box_logits), None, class_logits, grids, box_logits=box_logits)
