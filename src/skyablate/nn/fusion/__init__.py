"""The `fusion` group, which merges the inputs of one neck node, and the `refine` group, which runs after the neck.

Fusion contract: `Fusion(in_channels, **options)` receives the channel count of each input, and sets `channels` to that
of its output. `forward(feature_maps)` takes a list of (batch, in_channels[i], h, w), of which the first was resampled
from an adjacent level, and returns (batch, channels, h, w).

Refine contract: `Refine(channels, **options)` receives the neck's `Channels`. `forward(pyramid)` takes the neck's
`Pyramid` of (batch, channels[level], h / stride, w / stride), and returns one with the same keys and shapes.
"""

from skyablate.nn.fusion.aff import Aff
from skyablate.nn.fusion.awf import Awf
from skyablate.nn.fusion.concat import Concat
from skyablate.nn.fusion.plain_sum import Sum
from skyablate.nn.fusion.weighted_sum import WeightedSum

__all__ = ["Aff", "Awf", "Concat", "Sum", "WeightedSum"]
