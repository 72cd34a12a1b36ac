"""The layers from which backbones and necks are built."""

from skyablate.nn.layers.aggregation_bodies import BodySite, C2f, C3k2
from skyablate.nn.layers.bodies import C3, BlockSlot, Body, Slot, Stack, Unit
from skyablate.nn.layers.conv_norm import ConvNorm, build_batch_norm, fold_batch_norms
from skyablate.nn.layers.pyramid_pooling import PyramidPooling
from skyablate.nn.layers.self_attention import C2Psa
from skyablate.nn.layers.stems import Focus, darknet53_stem, strided_stem

__all__ = [
    "C3",
    "BlockSlot",
    "Body",
    "BodySite",
    "C2Psa",
    "C2f",
    "C3k2",
    "ConvNorm",
    "Focus",
    "PyramidPooling",
    "Slot",
    "Stack",
    "Unit",
    "build_batch_norm",
    "darknet53_stem",
    "fold_batch_norms",
    "strided_stem",
]
