"""The checkpoints of YOLOv8, YOLO11 and YOLO26 detectors, with any consecutive levels."""

from itertools import pairwise, zip_longest
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from skyablate.errors import SkyablateError
from skyablate.models.checkpoints.pickles import PickleStub, iterate_renamed_tensors

TASKS_BY_HEAD_PREFIX = {"Segment": "segmentation", "Pose": "pose", "OBB": "oriented box", "Classify": "classification"}
_TRANSFORMER_RENAMES = {
    r"\battn\.qkv": "self_attention.qkv",
    r"\battn\.proj": "self_attention.project",
    r"\battn\.pe": "self_attention.position",
    r"\bffn\.": "feed_forward.",
}
_OUTER_RENAMES = {"^cv1": "enter", "^cv2": "merge"}
_BLOCK_RENAMES = {r"\.cv1": ".block.mix", r"\.cv2": ".block.spread", r"(^|\.)m\.": r"\1units."}
_NESTED_RENAMES = {
    r"^(m\.\d+)\.cv1": r"\1.block.enter",
    r"^(m\.\d+)\.cv2": r"\1.block.bypass",
    r"^(m\.\d+)\.cv3": r"\1.block.merge",
    r"^(m\.\d+)\.m": r"\1.block.m",
}


class _Layer(NamedTuple):
    type_name: str
    module_name: str = ""  # in `Detector`; empty for a layer without weights
    sources: int | list[int] = -1  # the indices of the layers that it reads; -1 is the preceding one


def convert_ultralytics_layers(path: Path, layers: list[PickleStub]) -> tuple[dict[str, Tensor], str, list[str]]:
    """Return the tensors of `layers` under `Detector`'s keys, the family's name, and overrides for its presets."""
    type_names = [layer.type_name for layer in layers]
    for prefix, task in TASKS_BY_HEAD_PREFIX.items():
        if type_names[-1].startswith(prefix):
            raise SkyablateError(f"{path} is a model for {task}. Only detection models can be loaded.")
    body_type = "C3k2" if "C3k2" in type_names else "C2f"
    # The pooling follows the stem and two layers for each stage from p2 on.
    last_level = (type_names.index("SPPF") + 1) // 2 if "SPPF" in type_names else 5
    levels = [f"p{number}" for number in range(max(last_level - type_names.count("Upsample"), 2), last_level + 1)]
    expected_layers = _list_expected_layers(body_type, levels)
    for index, (layer, expected) in enumerate(zip_longest(layers, expected_layers)):
        if difference := _find_difference(layer, expected):
            raise SkyablateError(f"{path} is not a YOLOv8, YOLO11 or YOLO26 detector: layer {index} {difference}.")

    if "bn" not in layers[0].get_children():
        raise SkyablateError(f"{path} was saved with its batch norms fused. Use the checkpoint that training wrote.")

    tensors: dict[str, Tensor] = {}
    for layer, expected in zip(layers, expected_layers, strict=True):
        tensors.update(iterate_renamed_tensors(layer, expected.module_name, _select_renames(layer, levels)))
    if "head.bin_values" in tensors:
        tensors["head.bin_values"] = tensors["head.bin_values"].flatten()
    is_nms_free = "one2one_cv2" in layers[-1].get_children()
    family = "yolo26" if is_nms_free else "yolo11" if body_type == "C3k2" else "yolov8"
    overrides = [] if levels == ["p3", "p4", "p5"] else [f"levels={levels[0]}_{levels[-1]}"]
    pool = layers[type_names.index("SPPF")]
    is_linear = pool.get_children()["cv1"].get_children()["act"].type_name == "Identity"
    for key, value in {"linear_entry": is_linear, "residual": bool(pool.state.get("add"))}.items():
        overrides += [f"++pool.{key}={value}".lower()] * (value != is_nms_free)
    return tensors, family, overrides


def infer_ultralytics_scale(tensors: dict[str, Tensor], family: str) -> dict[str, float]:
    """Return the keys of `scale`. At a scale of 1, `p4` has 512 channels, and 6 units in YOLOv8 or 2 in the others."""
    width = len(tensors["backbone.p4.down.conv.weight"]) / 512
    last_channels = max(len(tensors.get(f"backbone.p{number}.down.conv.weight", ())) for number in (4, 5, 6))
    unit_count = len({key.split(".")[4] for key in tensors if key.startswith("backbone.p4.body.units.")})
    scale = {"width": width, "max_channels": round(last_channels / width)}
    if family == "yolov8":
        return scale | {"depth": round(unit_count / 6, 2)}
    is_large = "backbone.p2.body.units.0.block.merge.conv.weight" in tensors
    return scale | {"depth": unit_count / 2, "neck_depth": round(unit_count / 3, 2), "large": is_large}


def _list_expected_layers(body_type: str, levels: list[str]) -> list[_Layer]:
    layers, output_indices = [_Layer("Conv", "backbone.stem")], {}
    for level in (f"p{number}" for number in range(2, int(levels[-1][1:]) + 1)):
        layers += [_Layer("Conv", f"backbone.{level}.down"), _Layer(body_type, f"backbone.{level}.body")]
        if level == levels[-1]:
            layers += [_Layer("SPPF", f"backbone.{level}.pool")]
            layers += [_Layer("C2PSA", f"backbone.{level}.psa")] * (body_type == "C3k2")
        output_indices[level] = len(layers) - 1
    nodes = [(_Layer("Upsample"), "top_down", level) for level in levels[-2::-1]]
    nodes += [(_Layer("Conv", f"neck.down.{fine}"), "bottom_up", level) for fine, level in pairwise(levels)]
    for resampling, direction, level in nodes:
        concatenation = _Layer("Concat", "", [-1, output_indices[level]])
        layers += [resampling, concatenation, _Layer(body_type, f"neck.{direction}.{level}.body")]
        output_indices[level] = len(layers) - 1
    return [*layers, _Layer("Detect", "head", [output_indices[level] for level in levels])]


def _find_difference(layer: PickleStub | None, expected: _Layer | None) -> str | None:
    """Describe how `layer` differs from `expected` in what the shapes of its tensors do not show."""
    actual_type, expected_type = (item.type_name if item else "absent" for item in (layer, expected))
    if layer is None or expected is None or actual_type != expected_type:
        return f"is {actual_type}, expected {expected_type}"
    if layer.state["f"] != expected.sources:
        return f"reads the layers {layer.state['f']}, expected {expected.sources}"
    has_shortcuts = actual_type == "C3k2" or expected.module_name.startswith("backbone")
    expected_values = {
        "Bottleneck": ("add", has_shortcuts),
        "Upsample": ("mode", "nearest"),
        "MaxPool2d": ("kernel_size", 5),
    }
    for _, module in layer.iterate_modules():
        key, value = expected_values.get(module.type_name, ("", None))
        if module.state.get(key) != value:
            return f"has a {module.type_name} with {key}={module.state.get(key)}, expected {value}"
    return None


def _select_renames(layer: PickleStub, levels: list[str]) -> dict[str, str]:
    """Return the substitutions, in order, that convert the tensor names of `layer` to those of its counterpart."""
    if layer.type_name == "Detect":
        branch_renames = {
            rf"^{peer_prefix}{peer_branch}\.{index}\.": f"{prefix}.{level}.{branch}."
            for peer_prefix, prefix in (("", "one_to_many"), ("one2one_", "one_to_one"))
            for peer_branch, branch in (("cv2", "boxes"), ("cv3", "classes"))
            for index, level in enumerate(levels)
        }
        return {**branch_renames, r"^dfl\.conv\.weight": "bin_values"}
    if layer.type_name == "C2PSA":
        return {**_OUTER_RENAMES, r"^m\.": "blocks.", **_TRANSFORMER_RENAMES}
    is_nested = any(module.type_name == "C3k" for _, module in layer.iterate_modules())
    return {**_OUTER_RENAMES, **(_NESTED_RENAMES if is_nested else {}), **_BLOCK_RENAMES, **_TRANSFORMER_RENAMES}
