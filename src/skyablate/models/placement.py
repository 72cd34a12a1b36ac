"""Insertion of blocks, attention and activations into the named slots of a network."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import cast

from torch import nn

from skyablate.errors import SkyablateError
from skyablate.models.backbones.timm_backbone import PretrainedFeatureExtractor
from skyablate.models.weights import fork_rng
from skyablate.nn.layers import BlockSlot, Body, ConvNorm, Slot
from skyablate.structures import BlockFactory


def insert_blocks(model: nn.Module, block_factory: Callable[..., nn.Module], seed: int) -> None:
    """Replace every `BlockSlot` of `model` with a new block, in place."""
    for name, module in list(model.named_modules()):
        if isinstance(module, BlockSlot):
            with fork_rng(seed, name):
                model.set_submodule(name, block_factory(module.channels, **module.hints))


def replace_activations(model: nn.Module, activation_factory: Callable[[], nn.Module]) -> None:
    """Replace every `nn.SiLU` of `model` in place, except inside a `PretrainedFeatureExtractor`."""
    for name, module in list(model.named_children()):
        if isinstance(module, nn.SiLU):
            model.set_submodule(name, activation_factory())
        elif not isinstance(module, PretrainedFeatureExtractor):
            replace_activations(module, activation_factory)


def insert_attention(model: nn.Module, attention_factory: BlockFactory, patterns: Sequence[str], seed: int) -> None:
    """Replace each site whose name matches one of `patterns`.

    A site is a `Slot`, a `Body` that preserves its channel count, or any `Body` of the backbone. If the count changes,
    a 1x1 convolution precedes the attention.
    """
    for pattern in patterns:
        sites: dict[str, Slot | Body] = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, Slot | Body) and (module.channels is not None or name.startswith("backbone."))
        }
        if not (matched_names := [name for name in sites if _is_pattern_match(name, pattern)]):
            site_names = ", ".join(name for name in sites if ".units." not in name)
            raise SkyablateError(
                f"placement: '{pattern}' matches no site of this model. Its sites are {site_names}, "
                "and <body>.units.<number>.attention inside each body."
            )
        for name in matched_names:
            with fork_rng(seed, name):
                model.set_submodule(name, _build_replacement(sites[name], attention_factory))


def _build_replacement(site: Slot | Body, attention_factory: BlockFactory) -> nn.Module:
    if isinstance(site, Body) and site.channels is None:
        return nn.Sequential(ConvNorm(site.in_channels, site.out_channels), attention_factory(site.out_channels))
    return attention_factory(cast(int, site.channels))


def _is_pattern_match(name: str, pattern: str) -> bool:
    """Return whether the dotted `name` matches the glob `pattern`, in which `*` does not match a dot."""
    return name.count(".") == pattern.count(".") and all(map(fnmatchcase, name.split("."), pattern.split(".")))
