"""Backbones, necks, heads, and the detector that connects them."""

from skyablate.models.backbones.darknet import Darknet, TinyDarknet
from skyablate.models.backbones.timm_backbone import TimmBackbone
from skyablate.models.distance_head import DistanceHead
from skyablate.models.heads import AnchorFreeHead, CoupledHead, DecoupledHead
from skyablate.models.necks.darknet_fpn import DarknetFpn
from skyablate.models.necks.path_aggregation import LightNeck, PathAggregation

__all__ = [
    "AnchorFreeHead",
    "CoupledHead",
    "Darknet",
    "DarknetFpn",
    "DecoupledHead",
    "DistanceHead",
    "LightNeck",
    "PathAggregation",
    "TimmBackbone",
    "TinyDarknet",
]
