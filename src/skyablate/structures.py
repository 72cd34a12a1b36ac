"""The tensor types that the parts of a detector exchange. Boxes are always xyxy, in pixels of the network input."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

Pyramid = dict[str, Tensor]
"""Feature maps of shape (batch, channels, height, width), keyed by level (`p2` to `p6`), finest first."""

Channels = dict[str, int]
"""The channel count of each level of a pyramid. Every part is built from the `Channels` of the preceding part."""

BlockFactory = Callable[[int], nn.Module]
"""A constructor that takes a channel count and returns a module whose output has the shape of its input."""

PADDING_BOX_SIDE = 2.0**-10
"""A padding row of `Targets` is a box with this side length at the origin of image 0, with label 0."""


def get_stride(level: str) -> int:
    """Return the input pixels per cell of `level`: 8 for `p3`."""
    return 1 << int(level.removeprefix("p"))


def list_levels(last_level: str) -> list[str]:
    """Return the levels from `p2` to `last_level`, inclusive."""
    return [f"p{number}" for number in range(2, int(last_level.removeprefix("p")) + 1)]


class Targets(NamedTuple):
    """The ground-truth boxes of a batch, concatenated so that no image is padded to the box count of another."""

    boxes: Tensor  # (n, 4)
    labels: Tensor  # (n,), class indices
    images: Tensor  # (n,), the batch index of each box's image

    def find_padding(self) -> Tensor:
        """Return which rows (n,) only pad the list to a fixed length. An assigner must give them a weight of 0."""
        return self.boxes[:, 2:].amax(dim=1) <= PADDING_BOX_SIDE


class Batch(NamedTuple):
    images: Tensor  # (batch, height, width, 3), RGB, uint8
    targets: Targets


class Predictions(NamedTuple):
    """The raw outputs of a head. Priors are ordered by level, row, column and index within the cell."""

    boxes: Tensor  # (batch, priors, 4), in the assigner's encoding
    objectness: Tensor | None  # (batch, priors), logits; None for a head without objectness
    classes: Tensor  # (batch, priors, num_classes), logits
    grids: tuple[tuple[int, int], ...]  # the row and column count of each level
    softmax: bool = False  # whether class probabilities are a softmax instead of independent sigmoids
    box_logits: Tensor | None = None  # (batch, priors, 4, bins), if `boxes` are the means of distributions
    has_distances: bool = False  # whether `boxes` are the distances from a cell's center to the four sides, in strides
    is_one_to_one: bool = False  # whether an assigner must match at most one prior to a target
    auxiliary: "Predictions | None" = None  # in training, the one-to-many outputs of a one-to-one head

    def compute_scores(self) -> Tensor:
        """Return objectness times class probability: (batch, priors, num_classes), float32."""
        logits = self.classes.float()
        scores = logits.softmax(dim=-1) if self.softmax else logits.sigmoid()
        return scores if self.objectness is None else scores * self.objectness.float().sigmoid()[..., None]


class Matches(NamedTuple):
    """Candidate pairs of a prior and a target.

    Rejected pairs have a weight of 0. Removing them would make shapes data-dependent and synchronize the device.
    """

    priors: Tensor  # (m,), indices into the flattened (batch, priors)
    targets: Tensor  # (m,), row indices into `Targets`
    boxes: Tensor  # (m, 4), the prior's decoded box, with gradient
    weights: Tensor  # (m,), the pair's weight in the box and class terms
    per_level: Tensor  # (levels,), the count of accepted pairs
    encoded: Tensor | None = None  # (m, 4), the raw box that decodes to the target, if the assigner provides it
    scores: Tensor | None = None  # (m,), the target of the pair's class score, if the assigner provides it
    auxiliary: "Matches | None" = None  # the matches of `Predictions.auxiliary`
