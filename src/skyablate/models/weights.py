"""A model's weights: seeded initialization, saving, reading (also from `.pt` checkpoints) and transfer."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from skyablate.errors import SkyablateError
from skyablate.models.checkpoints import read_checkpoint
from skyablate.nn.layers import ConvNorm
from skyablate.utils.files import atomic_write

# A smaller fraction almost always means that the file is for a model of another width.
MIN_TRANSFERRED_FRACTION = 0.1


@dataclass(frozen=True)
class Weights:
    path: Path
    tensors: dict[str, Tensor]
    classes: tuple[str, ...]


@dataclass(frozen=True)
class TransferReport:
    """Parameter counts by top-level module: copied from the file, left at their initial values, and not copied."""

    loaded: dict[str, int]
    fresh: dict[str, int]
    unused: dict[str, int]

    def __str__(self) -> str:
        return "; ".join(
            f"{part} {self.loaded.get(part, 0):,} loaded, {self.fresh.get(part, 0):,} fresh"
            + (f", {self.unused[part]:,} in the file unused" if part in self.unused else "")
            for part in self.loaded | self.unused
        )


def derive_seed(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:8])


@contextmanager
def fork_rng(seed: int, name: str) -> Iterator[None]:
    """Seed torch's CPU generator from `seed` and `name` within the block, and restore its state afterward.

    With one global generator, adding a module would change the initial weights of every later layer, so a row of an
    ablation would differ from its baseline by more than that module.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, name))
        yield


def reseed_convolutions(model: nn.Module, seed: int) -> None:
    """Reinitialize each `ConvNorm` from `seed` and its name. Other modules keep their constructor's initialization."""
    for name, module in model.named_modules():
        if isinstance(module, ConvNorm):
            with fork_rng(seed, name):
                module.conv.reset_parameters()


def save_weights(model: nn.Module, class_names: Sequence[str], path: Path) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, metadata={"classes": json.dumps(list(class_names))}))


def read_weights(path: Path) -> Weights:
    """Read a run's `.safetensors` file or a YOLO `.pt` checkpoint."""
    if path.suffix != ".safetensors":
        checkpoint = read_checkpoint(path)
        return Weights(path, checkpoint.tensors, checkpoint.classes)
    try:
        with safe_open(path, framework="pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            return Weights(path, tensors, tuple(json.loads((file.metadata() or {}).get("classes", "[]"))))
    except (SafetensorError, OSError) as error:
        raise SkyablateError(f"{path} cannot be read as safetensors: {error}") from None


def transfer_weights(weights: Weights, model: nn.Module) -> TransferReport:
    """Copy every layer whose name and shapes match. Anchors scale the head's boxes, so they require the whole head."""
    state = model.state_dict()
    tensors = {name: tensor for name, tensor in weights.tensors.items() if name in state}
    mismatched_layers = {_get_layer_name(name) for name, tensor in tensors.items() if state[name].shape != tensor.shape}
    tensors = {name: tensor for name, tensor in tensors.items() if _get_layer_name(name) not in mismatched_layers}
    if any(_get_part_name(name) == "head" and name not in tensors for name in state):
        tensors = {name: tensor for name, tensor in tensors.items() if _get_part_name(name) != "assigner"}
    loaded, fresh, unused = Counter[str](), Counter[str](), Counter[str]()
    for name, parameter in model.named_parameters():
        loaded[_get_part_name(name)] += parameter.numel() * (name in tensors)
        fresh[_get_part_name(name)] += parameter.numel() * (name not in tensors)
    for name, tensor in weights.tensors.items():
        if name not in tensors and name.endswith(("weight", "weights", "bias")):
            unused[_get_part_name(name)] += tensor.numel()

    if (fraction := loaded.total() / (loaded.total() + fresh.total())) < MIN_TRANSFERRED_FRACTION:
        raise SkyablateError(
            f"weights: {weights.path} matches only {fraction:.1%} of this model's parameters. Select the model that "
            "it was trained with, as omitting model= does for a run or a .pt file, and a budget that does not reduce "
            "the width (budget=paper)."
        )
    model.load_state_dict(tensors, strict=False)
    return TransferReport(dict(loaded), dict(fresh), dict(unused))


def _get_part_name(key: str) -> str:
    return key.partition(".")[0]


def _get_layer_name(key: str) -> str:
    """Return one name for a convolution and its batch norm, because the statistics are invalid for a new kernel."""
    return key.rpartition(".")[0].removesuffix(".conv").removesuffix(".norm")
