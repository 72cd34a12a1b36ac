"""Reading the `.pt` checkpoints of YOLOv5, YOLOv8, YOLO11 and YOLO26, and recognizing their architecture."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml
from torch import Tensor

from skyablate.config.groups import CONF_DIRECTORY
from skyablate.errors import SkyablateError
from skyablate.models.checkpoints.pickles import unpickle_with_stubs
from skyablate.models.checkpoints.ultralytics import convert_ultralytics_layers, infer_ultralytics_scale
from skyablate.models.checkpoints.yolov5 import convert_yolov5_layers, infer_yolov5_scale

# The start of the paths of each family's files in `conf/scale`.
SCALE_PREFIXES = {"yolov5": "", "yolov8": "by_backbone/yolov8_"} | dict.fromkeys(
    ("yolo11", "yolo26"), "by_backbone/yolo11_"
)


class Checkpoint(NamedTuple):
    tensors: dict[str, Tensor]  # in float32, under `Detector`'s keys
    classes: tuple[str, ...]
    family: str  # a preset's name without its scale
    overrides: list[str]  # the differences from the family's presets, except for the scale


def read_checkpoint(path: Path, require_silu: bool = False) -> Checkpoint:
    """Read the EMA weights in the `.pt` file `path`, or else its model's. No pickled code is run.

    `require_silu` rejects a model with another activation, which the tensors do not record.
    """
    checkpoint = unpickle_with_stubs(path)
    model: Any = (checkpoint.get("ema") or checkpoint.get("model")) if isinstance(checkpoint, dict) else None
    try:
        layers, names = list(model.get_children()["model"].get_children().values()), model.state["names"]
        class_names = tuple(map(str, names.values() if isinstance(names, dict) else names))
        activations = {module.type_name for name, module in model.iterate_modules() if name.endswith(".act")}
        if type(model).__module__.startswith("ultralytics."):
            tensors, family, overrides = convert_ultralytics_layers(path, layers)
            activations.discard("Identity")
            if isinstance(input_size := (checkpoint.get("train_args") or {}).get("imgsz"), int):
                overrides.append(f"resolution={input_size}")
        else:
            tensors, family, overrides = convert_yolov5_layers(path, layers), "yolov5", []
    except (AttributeError, LookupError, TypeError):
        raise SkyablateError(f"{path} contains no YOLOv5, YOLOv8, YOLO11 or YOLO26 model.") from None
    if require_silu and (unsupported := activations - {"SiLU"}):
        raise SkyablateError(f"{path} uses the activation {min(unsupported)}. Only the default, SiLU, can be run.")
    return Checkpoint(tensors, class_names, family, overrides)


def recognize_checkpoint(path: Path) -> list[str]:
    """Return the overrides that build the model in the `.pt` file `path`. A preset is named where one matches."""
    tensors, _, family, overrides = read_checkpoint(path)
    try:
        scale = infer_yolov5_scale(tensors) if family == "yolov5" else infer_ultralytics_scale(tensors, family)
    except KeyError as error:
        raise SkyablateError(f"{path} is a modified {family} model: it has no tensor for {error}.") from None
    for name in "nsmlx":
        if scale == yaml.safe_load((CONF_DIRECTORY / f"scale/{SCALE_PREFIXES[family]}{name}.yaml").read_bytes()):
            has_preset = (CONF_DIRECTORY / "model" / f"{family}{name}.yaml").is_file()
            return [*([f"model={family}{name}"] if has_preset else [f"model={family}s", f"scale={name}"]), *overrides]
    return [f"model={family}s", *(f"scale.{key}={value}".lower() for key, value in scale.items()), *overrides]
