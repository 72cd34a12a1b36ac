"""Composes `conf/` and overrides into settings, and converts Hydra's errors to one-line messages."""

import copy
import json
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize, initialize_config_dir
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from skyablate.config.groups import CONF_DIRECTORY, find_options
from skyablate.config.overrides import (
    escape_interpolations,
    escape_unknown_interpolations,
    get_override_key,
)
from skyablate.config.schema import Settings
from skyablate.errors import SkyablateError, collapse_whitespace, format_suggestion
from skyablate.utils.files import get_file_stamp

COMPOSITION_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError)


class Composer:
    """Composes normalized overrides. `config_dirs` are additional directories of options, laid out like `conf/`."""

    def __init__(self, config_dirs: Sequence[Path] = ()) -> None:
        self._groups = find_options(*config_dirs)
        self._cache: dict[tuple[str, ...], tuple[dict[str, str], DictConfig, Any]] = {}
        self._search_path = [format_search_path([*config_dirs, CONF_DIRECTORY])]  # the first match wins
        files = [path for directory in (CONF_DIRECTORY, *config_dirs) for path in sorted(directory.rglob("*.yaml"))]
        self._file_stamps = tuple((path.absolute(), *get_file_stamp(path)) for path in files if path.is_file())

    def expand_sweep(self, overrides: Sequence[str]) -> list[list[str]]:
        """Return one list of overrides per job of a sweep, in Hydra's order."""
        with initialize_hydra() as hydra:
            parsed_overrides = OverridesParser.create(hydra.config_loader).parse_overrides(list(overrides))
            (combinations,) = BasicSweeper.split_arguments(parsed_overrides, max_batch_size=None)
        if not combinations:
            raise SkyablateError("the sweep has no jobs: one of its lists is empty.")
        return combinations

    def compose_settings(self, overrides: Sequence[str], defaults: Mapping[str, Any] | None = None) -> Settings:
        """Compose, resolve and validate the settings of one job.

        `defaults` replace the options' values at their dotted keys, before the overrides that set a value apply.
        """
        for key, _, value in (override.partition("=") for override in overrides):
            # Hydra would merge the listed options into one model.
            if key in self._groups and value.startswith("["):
                raise SkyablateError(f"{key} takes one option. To sweep several, use: -m {key}={value.strip('[]')}")
        try:
            values = self._compose_values(overrides, resolve=True, defaults=defaults)
        except MissingMandatoryValue as error:
            raise SkyablateError(f"{error.full_key} has no value. Add {error.full_key}=...") from None
        except COMPOSITION_ERRORS as error:
            raise SkyablateError(self._format_error(error, overrides)) from None
        return Settings.from_dict(make_paths_absolute(values))

    def has_option(self, group: str, option: str) -> bool:
        return option in self._groups.get(group, ())

    def read_choices(self, overrides: Sequence[str]) -> dict[str, str]:
        """Return the option of each group under `overrides`. Their other keys are ignored."""
        selections = [override for override in overrides if self._is_selection(override)]
        try:
            return self._compose_values(selections, resolve=False)["options"]
        except COMPOSITION_ERRORS as error:
            raise SkyablateError(self._format_error(error, selections)) from None

    def _compose_values(
        self, overrides: Sequence[str], resolve: bool, defaults: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        # Most jobs of a large sweep differ only in their seed, so they share one config.
        seeds = [override for override in overrides if re.fullmatch(r"seed=\d+", override)]
        # `++` accepts a Trainer argument with or without `+`, whether or not `conf/trainer` lists it.
        others = [re.sub(r"^\+*trainer\.", "++trainer.", override) for override in overrides if override not in seeds]
        if (cache_key := (json.dumps(defaults), *others)) not in self._cache:
            selections = [override for override in others if self._is_selection(override)]
            choices, job_config = copy.deepcopy(_compose_options((*self._search_path, *selections), self._file_stamps))
            for key, value in (defaults or {}).items():
                OmegaConf.update(job_config, key, escape_interpolations(value), merge=False, force_add=True)
            apply_value_overrides(job_config, [override for override in others if override not in selections])
            self._cache[cache_key] = choices, job_config, job_config.get("seed")
        choices, job_config, default_seed = self._cache[cache_key]
        job_config.seed = int(seeds[-1].removeprefix("seed=")) if seeds else default_seed
        values = OmegaConf.to_container(job_config, resolve=resolve, throw_on_missing=resolve)
        options = {group: name for group, name in choices.items() if group in self._groups}
        return {"options": options, **cast(dict[str, Any], values)}

    def _is_selection(self, override: str) -> bool:
        """Return whether `override` must go through Hydra's defaults list, instead of only setting a value."""
        key, sets_mapping = get_override_key(override), override.partition("=")[2].startswith("{")
        return bool(re.search(r"[/@]|^hydra\b", key)) or (key in self._groups and not sets_mapping)

    def _format_error(self, error: Exception, overrides: Sequence[str]) -> str:
        if isinstance(error, MissingConfigException) and error.missing_cfg_file:
            group, _, option = error.missing_cfg_file.rpartition("/")
            if options := self._groups.get(group):
                return (
                    f"{group} has no option '{option}'.{format_suggestion(option, options)} Its options: "
                    f"{', '.join(options)}. A custom option goes in DIR/{group}/, and needs --config-dir DIR."
                )
        choices = [override for override in overrides if get_override_key(override) in self._groups]
        match = re.match(r"Could not override '([^']+)'", str(error))
        if match and match[1] not in map(get_override_key, choices):
            return format_unknown_key(match[1], self._compose_values(choices, resolve=False))
        if choices and "must be a string or a list" in str(error):
            return f"'{choices[0]}' must name an option: {', '.join(self._groups[get_override_key(choices[0])])}."
        return collapse_whitespace(error)


@lru_cache(maxsize=256)
def _compose_options(selections: tuple[str, ...], file_stamps: Hashable) -> tuple[dict[str, str], DictConfig]:
    """Return the chosen options and their merged config. `file_stamps` invalidates the cache when a file changes."""
    # Hydra searches the primary config's directory first, so `conf/` would hide a user's option of the same name.
    ConfigStore.instance().store("skyablate_config", OmegaConf.load(CONF_DIRECTORY / "config.yaml"))
    with initialize(config_path=None, job_name="skyablate", version_base="1.3"):
        config = compose("skyablate_config", list(selections), return_hydra_config=True)
    job_config = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    return dict(config.hydra.runtime.choices), job_config


def apply_value_overrides(config: DictConfig, overrides: Sequence[str]) -> None:
    """Apply `overrides` that select no option to a composed or stored `config` in place, as `compose` does last."""
    OmegaConf.set_struct(config, True)
    parsed_overrides = OverridesParser.create().parse_overrides(list(overrides))
    for override in parsed_overrides:
        if "${" in str(override.input_line) and not override.is_sweep_override():
            override._value = escape_unknown_interpolations(override.value(), map(str, config))
    ConfigLoaderImpl._apply_overrides_to_config(parsed_overrides, config)


@contextmanager
def initialize_hydra() -> Iterator[Any]:
    """Yield a `Hydra` instance for `conf/`, and convert a `HydraException` in the block to `SkyablateError`."""
    with initialize_config_dir(str(CONF_DIRECTORY), job_name="skyablate", version_base="1.3"):
        try:
            yield GlobalHydra.instance().hydra
        except HydraException as error:
            raise SkyablateError(collapse_whitespace(error)) from None


def format_search_path(config_dirs: Sequence[Path]) -> str:
    """Return the override that adds `config_dirs` to Hydra's search path."""
    # Hydra reads this list without resolving it, so `${` must not be escaped.
    sources = ",".join(QuotedString(f"file://{path.absolute()}", Quote.single).with_quotes() for path in config_dirs)
    return f"hydra.searchpath=[{sources}]"


def make_paths_absolute(values: dict[str, Any]) -> dict[str, Any]:
    """Make the paths in `values` absolute in place, so that a stored config is independent of the working directory."""
    for section, key in ((values, "store"), (values.get("data"), "root")):
        if isinstance(section, dict) and section.get(key) is not None:
            section[key] = str(Path(str(section[key])).expanduser().absolute())
    backbone = values.get("backbone")
    if isinstance(backbone, dict) and isinstance(backbone.get("pretrained"), str):
        backbone["pretrained"] = str(Path(backbone["pretrained"]).expanduser().absolute())
    return values


def format_unknown_key(key: str, values: dict[str, Any]) -> str:
    """Return the error message for a `key` that the composed `values` lack. Removes `options` from `values`."""
    options = values.pop("options")
    valid_keys = [*_iterate_dotted_keys(values), *options]
    group = key.partition(".")[0]
    message = (f"{group}={options[group]} has" if group in options else "there is") + f" no key '{key}'."
    if key == "data.root":
        return f"{message} Select the dataset's format too, such as data=visdrone."
    nested_keys = [valid_key for valid_key in valid_keys if valid_key.endswith(f".{key}")]
    return message + (f" Did you mean '{nested_keys[0]}'?" if nested_keys else format_suggestion(key, valid_keys))


def _iterate_dotted_keys(values: dict[str, Any]) -> Iterator[str]:
    for key, value in values.items():
        if not key.startswith("_"):
            yield key
            if isinstance(value, dict):
                yield from (f"{key}.{nested_key}" for nested_key in _iterate_dotted_keys(value))
