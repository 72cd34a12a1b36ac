"""Reading a checkpoint of pickled modules without importing or running their code."""

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from skyablate.errors import SkyablateError

# These globals are replaced by stubs and never imported. Any other one is a user's own layer, or code to be run.
ALLOWED_PICKLE_GLOBALS = re.compile(
    r"((yolov5\.)?models|ultralytics|torch\.nn\.modules|pathlib|numpy|albumentations)\..+"
    r"|argparse\.Namespace|types\.SimpleNamespace|builtins\.getattr|collections\.\w+"
)


class PickleStub:
    """Substitutes for a pickled class, and only stores the instance's state."""

    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state

    @property
    def type_name(self) -> str:
        return type(self).__name__

    def get_children(self) -> dict[str, "PickleStub"]:
        return {name: child for name, child in self.state["_modules"].items() if child is not None}

    def iterate_modules(self, name: str = "") -> Iterator[tuple[str, "PickleStub"]]:
        """Yield the dotted name and the stub of this module, and of each module inside it."""
        yield name, self
        for child_name, child in self.get_children().items():
            yield from child.iterate_modules(f"{name}.{child_name}".removeprefix("."))


def unpickle_with_stubs(path: Path) -> Any:
    """Load `path` by torch's weights-only loader, with a stub for each class."""
    if not zipfile.is_zipfile(path):
        raise SkyablateError(f"{path} is not a PyTorch checkpoint, or is truncated.")
    try:
        global_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        if unexpected_names := sorted(name for name in global_names if not ALLOWED_PICKLE_GLOBALS.fullmatch(name)):
            raise SkyablateError(
                f"{path} was not loaded: its pickle references {unexpected_names[0]}, "
                "which no checkpoint of an unmodified YOLOv5, YOLOv8, YOLO11 or YOLO26 does."
            )
        stubs: list[Any] = []
        for name in global_names:
            module_name, _, class_name = name.rpartition(".")
            stubs.append((type(class_name, (PickleStub,), {"__module__": module_name}), name))
        with torch.serialization.safe_globals(stubs):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError):
        raise SkyablateError(f"{path} is corrupt, or is not a YOLO checkpoint.") from None


def iterate_renamed_tensors(layer: PickleStub, prefix: str, renames: Mapping[str, str]) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of `layer` in float32, keyed by `prefix` and their name after the substitutions `renames`."""
    for module_name, module in layer.iterate_modules():
        for name, tensor in (*module.state["_parameters"].items(), *module.state["_buffers"].items()):
            if tensor is not None:
                key = f"{module_name}.{name}".removeprefix(".")
                for pattern, replacement in {**renames, r"\bbn\.": "norm."}.items():
                    key = re.sub(pattern, replacement, key)
                yield f"{prefix}.{key}", tensor.detach().float() if tensor.is_floating_point() else tensor.detach()
