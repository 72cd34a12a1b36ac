"""Classifies command-line overrides, and quotes their values for Hydra's override grammar."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from skyablate.errors import SkyablateError

# Always quoted: Hydra parses a run id such as 12e345 as a number, and rejects a path such as `data[1]`.
PATH_KEYS = ("data.root", "weights", "store")
ENVIRONMENT_PATTERN = r"oc\.env:"


def get_override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def is_hydra_override(override: str) -> bool:
    return get_override_key(override).startswith(("hydra.", "hydra/"))


def is_search(overrides: Sequence[str]) -> bool:
    """Return whether `overrides` select a sweeper other than Hydra's basic one."""
    return any(get_override_key(text) == "hydra/sweeper" and not text.endswith("=basic") for text in overrides)


def escape_interpolations(value: Any, active_pattern: str = "(?!)") -> Any:
    """Escape each `${` in the strings of the nested `value` for OmegaConf, unless `active_pattern` matches after it."""
    if isinstance(value, dict):
        return {key: escape_interpolations(item, active_pattern) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_interpolations(item, active_pattern) for item in value]
    return re.sub(rf"(\\*)\$\{{(?!{active_pattern})", r"\1\1\\${", value) if isinstance(value, str) else value


def escape_unknown_interpolations(value: Any, top_level_keys: Iterable[str]) -> Any:
    """Escape each `${` in an override's `value` that is not escaped, and names neither a config key nor a resolver."""
    references = [r"[\w.]+:", r"\.+\w", *(rf"{re.escape(key)}[.\[}}]" for key in top_level_keys)]
    return escape_interpolations(value, "|".join([r"(?<=\\\$\{)", *references]))


def quote_value(text: str) -> str:
    """Quote `text` as a literal string. Only the interpolation `${oc.env:NAME}` stays active."""
    return QuotedString(escape_interpolations(text, ENVIRONMENT_PATTERN), Quote.single).with_quotes()


def normalize_override(override: str, *, allow_sweep: bool = False) -> str:
    """Quote a path or non-ASCII value of `override`, and validate its syntax. A sweep needs `allow_sweep`."""
    key, separator, value = override.partition("=")
    if not separator and not key.startswith("~"):
        raise SkyablateError(f"'{override}' is not of the form key=value.")
    is_quoted = value[:1] in ("'", '"')
    if get_override_key(override) in PATH_KEYS and separator and value != "null" and not is_quoted:
        paths = value.split(",") if allow_sweep and not Path(value).expanduser().exists() else [value]
        override = f"{key}={','.join(path if path == 'null' else quote_value(path) for path in paths)}"
    elif get_override_key(override) == "backbone.pretrained" and "${" in value and not is_quoted:
        override = f"{key}={quote_value(value)}"
    elif not value.isascii() and not is_quoted and value[0] not in "[{":
        override = f"{key}={','.join(map(quote_value, value.split(',')))}"
    try:
        parsed_override = OverridesParser.create().parse_overrides([override])[0]
    except HydraException as error:
        raise SkyablateError(
            f"cannot parse '{override}': {str(error).splitlines()[0]}. A value with brackets or = needs quotes, "
            "as in \"key='a (b)'\"."
        ) from None
    if parsed_override.is_sweep_override() and not allow_sweep:
        raise SkyablateError(f"'{override}' lists several values. To sweep them, use: skyablate train -m ...")
    return override
