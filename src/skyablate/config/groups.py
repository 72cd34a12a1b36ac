"""The config groups and their options, read directly from the YAML files so that `--help` need not import Hydra."""

from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml

from skyablate.errors import SkyablateError, collapse_whitespace, format_suggestion

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has `conf` and `experiments` inside the package, and a checkout has them next to `src`.
_ROOT_DIRECTORY = _PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "conf").is_dir() else _PACKAGE_DIRECTORY.parents[1]
CONF_DIRECTORY, EXPERIMENTS_DIRECTORY = _ROOT_DIRECTORY / "conf", _ROOT_DIRECTORY / "experiments"

# The groups that define the network, with their descriptions.
NETWORK_GROUPS = {
    "block": "The repeated block",
    "attention": "The attention module",
    "placement": "Attention insertion sites",
    "neck": "The neck's topology",
    "fusion": "Fusion at neck nodes",
    "laterals": "A PAN's lateral layers",
    "upsample": "Upsampling in the neck",
    "downsample": "Downsampling layers",
    "refine": "A module after the neck",
    "head": "The detection head",
    "levels": "Strides, p2=4 to p6=64",
    "scale": "Width and depth",
    "backbone": "The backbone's stages",
    "stem": "The first layers",
    "body": "The container of blocks",
    "pool": "Pyramid pooling",
    "activation": "The activation function",
}
GROUP_DESCRIPTIONS = {
    "model": "A preset of options",
    "data": "The dataset or format",
    "budget": "Length; set by `data`",
    **NETWORK_GROUPS,
    "assigner": "Priors and matching",
    "criterion": "The loss terms",
    "loss": "The box loss",
    "classes": "Class merging",
    "preprocess": "Image preprocessing",
    "augment": "Augmentation",
    "crops": "Whole images or crops",
    "optimizer": "The optimizer",
    "scheduler": "Learning rate decay",
    "trainer": "Lightning's arguments",
    "callbacks": "Lightning callbacks",
    "logger": "The metric logger",
    "recipe": "Size, batch and schedule",
}


@dataclass(frozen=True)
class Option:
    name: str
    description: str  # the first comment of its file
    settings: list[str]  # in override syntax: the options that it selects, then its keys


def find_options(*config_dirs: Path) -> dict[str, list[str]]:
    """Return the sorted option names of each group, from `conf/` and `config_dirs`."""
    groups: dict[str, set[str]] = {}
    for directory in (CONF_DIRECTORY, *config_dirs):
        if not directory.is_dir():
            raise SkyablateError(f"--config-dir: the directory {directory} does not exist.")
        for path in directory.glob("*/*.yaml"):
            groups.setdefault(path.parent.name, set()).add(path.stem)
    return {group: sorted(options) for group, options in sorted(groups.items())}


def list_groups(*config_dirs: Path) -> dict[str, list[str]]:
    """Return `find_options` in display order: groups as in `GROUP_DESCRIPTIONS`, and the default option first."""
    groups = find_options(*config_dirs)
    defaults = _get_choices(_load_mapping(CONF_DIRECTORY / "config.yaml"))
    return {
        group: sorted(groups[group], key=lambda option: option != defaults.get(group))
        for group in dict.fromkeys([*GROUP_DESCRIPTIONS, *groups])
    }


def read_options(group: str, *config_dirs: Path) -> list[Option]:
    """Read the options of `group`. As in `Composer`, the first of `config_dirs` with a file wins, then `conf/`."""
    groups = list_groups(*config_dirs)
    if group not in groups:
        raise SkyablateError(
            f"there is no group '{group}'.{format_suggestion(group, groups)} The groups: {', '.join(groups)}."
        )
    directories = (*config_dirs, CONF_DIRECTORY)
    candidates = ([directory / group / f"{name}.yaml" for directory in directories] for name in groups[group])
    return [_read_option(next(filter(Path.is_file, paths))) for paths in candidates]


@cache
def read_preset_choices(model: str) -> dict[str, str]:
    """Return the option of each group under the built-in preset `model`. Any other `model` gets the defaults."""
    paths = filter(Path.is_file, [CONF_DIRECTORY / "config.yaml", CONF_DIRECTORY / "model" / f"{model}.yaml"])
    return {group: option for path in paths for group, option in _get_choices(_load_mapping(path)).items()}


def _read_option(path: Path) -> Option:
    values = _load_mapping(path)
    lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    comments = [line.lstrip("# ") for line in takewhile(lambda line: line.startswith("#"), lines)]
    prefix = "" if "@package _global_" in comments else f"{path.parent.name}."
    choices = [f"{group}={option}" for group, option in _get_choices(values).items()]
    description = " ".join(comment for comment in comments if not comment.startswith("@package"))
    return Option(path.stem, description, choices + _to_overrides(values, prefix))


def _load_mapping(path: Path) -> dict[str, Any]:
    try:
        values = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise SkyablateError(f"{path} is not valid YAML: {collapse_whitespace(error)}") from None
    if not isinstance(values, dict):
        raise SkyablateError(f"{path} must contain a mapping of keys to values.")
    return values


def _get_choices(values: dict[str, Any]) -> dict[str, str]:
    entries = [entry for entry in values.get("defaults") or () if isinstance(entry, dict)]
    entries = [entry for entry in entries if not any(key.startswith("optional ") for key in entry)]
    return {key.removeprefix("override ").lstrip("/"): option for entry in entries for key, option in entry.items()}


def _to_overrides(values: dict[str, Any], prefix: str) -> list[str]:
    overrides = []
    for key, value in values.items():
        if isinstance(value, dict):
            overrides += _to_overrides(value, f"{prefix}{key}.")
        elif key != "defaults" and not str(key).startswith("_"):
            text = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=10_000).strip()[1:-1]
            overrides.append(f"{prefix}{key}={text.replace(', ', ',')}")
    return overrides
