"""The checkpoints of YOLOv5 releases 6 and 7."""

import re
from pathlib import Path

import torch
from torch import Tensor

from skyablate.errors import SkyablateError
from skyablate.models.checkpoints.pickles import PickleStub, iterate_renamed_tensors

# For each YOLOv5 layer index with weights: the layer's class name, and the module name in `Detector`.
UPSTREAM_LAYERS = {
    0: ("Conv", "backbone.stem"),
    1: ("Conv", "backbone.p2.down"),
    2: ("C3", "backbone.p2.body"),
    3: ("Conv", "backbone.p3.down"),
    4: ("C3", "backbone.p3.body"),
    5: ("Conv", "backbone.p4.down"),
    6: ("C3", "backbone.p4.body"),
    7: ("Conv", "backbone.p5.down"),
    8: ("C3", "backbone.p5.body"),
    9: ("SPPF", "backbone.p5.pool"),
    10: ("Conv", "neck.lateral.p5"),
    13: ("C3", "neck.top_down.p4.body"),
    14: ("Conv", "neck.lateral.p4"),
    17: ("C3", "neck.top_down.p3.body"),
    18: ("Conv", "neck.down.p3"),
    20: ("C3", "neck.bottom_up.p4.body"),
    21: ("Conv", "neck.down.p4"),
    23: ("C3", "neck.bottom_up.p5.body"),
    24: ("Detect", "head"),
}
UPSTREAM_KEY_RENAMES = {
    "Conv": {},
    "C3": {
        r"^m\.(\d+)\.cv1": r"units.\1.block.mix",
        r"^m\.(\d+)\.cv2": r"units.\1.block.spread",
        "^cv1": "enter",
        "^cv2": "bypass",
        "^cv3": "merge",
    },
    "SPPF": {"^cv1": "enter", "^cv2": "merge"},
    "Detect": {r"^m\.0": "p3", r"^m\.1": "p4", r"^m\.2": "p5"},
}


def convert_yolov5_layers(path: Path, layers: list[PickleStub]) -> dict[str, Tensor]:
    """Return the tensors of `layers` under `Detector`'s keys."""
    tensors: dict[str, Tensor] = {}
    for index, (expected_type, prefix) in UPSTREAM_LAYERS.items():
        actual_type = layers[index].type_name if index < len(layers) else "missing"
        if actual_type != expected_type:
            raise SkyablateError(
                f"{path} is not a three-level YOLOv5 detector of release 6 or 7: "
                f"layer {index} is {actual_type}, expected {expected_type}."
            )
        tensors.update(iterate_renamed_tensors(layers[index], prefix, UPSTREAM_KEY_RENAMES[expected_type]))
    # YOLOv5 stores anchors in units of the stride.
    tensors["assigner.anchors"] = tensors.pop("head.anchors") * torch.tensor([8, 16, 32]).view(3, 1, 1)
    tensors.pop("head.anchor_grid", None)
    return tensors


def infer_yolov5_scale(tensors: dict[str, Tensor]) -> dict[str, float]:
    """Return the keys of `scale`. At a scale of 1, `p5` has 1024 channels and `p4` has 9 blocks."""
    block_pattern = re.compile(r"backbone\.p4\.body\.units\.\d+\.block\.mix\.conv\.weight")
    block_count = sum(bool(block_pattern.fullmatch(key)) for key in tensors)
    return {"width": len(tensors["backbone.p5.down.conv.weight"]) / 1024, "depth": round(block_count / 9, 2)}
