"""Applying command-line overrides to the stored settings of a trained model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import ConfigCompositionException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from skyablate.config.composer import Composer, apply_value_overrides, format_unknown_key, make_paths_absolute
from skyablate.config.groups import find_options
from skyablate.config.overrides import escape_interpolations, get_override_key, normalize_override
from skyablate.config.schema import Settings
from skyablate.errors import SkyablateError, collapse_whitespace, format_suggestion

TRUSTED_TARGET_KEY = "preprocess._target_"


class InferenceOverrides:
    """Validates `overrides` against the top-level keys `allowed_keys`. `store` and `trusted_target` may be None."""

    def __init__(self, overrides: Sequence[str], allowed_keys: Sequence[str], config_dirs: Sequence[Path] = ()) -> None:
        self._config_dirs, normalized = config_dirs, [normalize_override(override) for override in overrides]
        parsed = dict(zip(normalized, OverridesParser.create().parse_overrides(normalized), strict=True))
        self._values: dict[str, Any] = {get_override_key(text): parsed[text].value() for text in normalized}
        self.trusted_target, self.store = self._values.pop(TRUSTED_TARGET_KEY, None), self._values.pop("store", None)
        self._overrides = [override for override in normalized if get_override_key(override) in self._values]
        for key in self._values:
            if _get_group(key) not in allowed_keys:
                raise SkyablateError(
                    f"'{key}' cannot be set for a trained model, only {', '.join(allowed_keys)}."
                    + format_suggestion(key, allowed_keys)
                )

    def apply_to(self, values: dict[str, Any], val_split: Mapping[str, Any], scoring: Mapping[str, Any]) -> Settings:
        """Return the stored settings `values` with the overrides applied.

        `val_split` gives defaults for the keys of a new `data` option, and `scoring` for the keys of `scoring`.
        """
        options = self._get_group_options(values)
        if options:
            values = self._compose_groups(values, options, val_split)
        # The training devices may not exist on this machine.
        values.update(device="auto", devices=1, precision="auto", scoring={**values["scoring"], **scoring})
        # Only an override may ask for a run's stored code to be executed.
        config = OmegaConf.create(escape_interpolations({**values, "code": "checked"}))
        for override in (override for override in self._overrides if _get_group(override) not in options):
            try:
                apply_value_overrides(config, [override])
            except ConfigCompositionException as error:
                message = " ".join(str(error).split())
                is_unknown = message.startswith("Could not override")
                raise SkyablateError(
                    format_unknown_key(get_override_key(override), values) if is_unknown else message
                ) from None
        try:
            resolved_values: Any = OmegaConf.to_container(config, resolve=True)
        except OmegaConfBaseException as error:
            raise SkyablateError(collapse_whitespace(error)) from None
        return Settings.from_dict(make_paths_absolute(resolved_values))

    def _get_group_options(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return the option of each config group that must be composed again."""
        options = {key: value for key, value in self._values.items() if key in ("data", "classes")}
        if "data.root" in self._values and "data" not in options and not values.get("data"):
            options["data"] = values.get("options", {}).get("data")
            if options["data"] not in find_options(*self._config_dirs)["data"]:
                raise SkyablateError("data.root also needs the dataset's format, such as data=visdrone.")
        return options

    def _compose_groups(
        self, values: dict[str, Any], options: dict[str, Any], val_split: Mapping[str, Any]
    ) -> dict[str, Any]:
        overrides = ["budget=paper", *(f"{group}={option}" for group, option in options.items())]
        overrides += [
            text for text in self._overrides if _get_group(text) in options and get_override_key(text) not in options
        ]
        composed = Composer(self._config_dirs).compose_settings(overrides).model_dump()
        values |= {group: composed[group] for group in options}
        values["options"] |= options
        # This may be the training dataset, moved or converted. Another val split would then contain training images.
        data = values["data"]
        data |= {key: val_split[key] for key in val_split if key in data and f"data.{key}" not in self._values}
        return values


def _get_group(override: str) -> str:
    return get_override_key(override).partition(".")[0]
