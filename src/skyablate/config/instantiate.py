"""The only module that instantiates a config. Hydra is the only registry."""

import inspect
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from skyablate.config.schema import PartConfig
from skyablate.errors import SkyablateError, collapse_whitespace, format_suggestion


def instantiate_partial(key: str, config: PartConfig) -> Callable[..., Any]:
    """Return the `_target_` of `config` with its arguments bound. Error messages name the config key `key`."""
    if "_target_" not in config:
        consequence = f", so '{key}.{next(iter(config))}' would have no effect" if config else ""
        raise SkyablateError(f"the option selected for {key} has no _target_{consequence}.")
    try:
        partial = instantiate(_protect_strings(config), _partial_=True, _convert_="all")
    except InstantiationException as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        is_missing = isinstance(cause, ModuleNotFoundError) and cause.name == config["_target_"].partition(".")[0]
        hint = ". Run the command in that module's directory, install it, or add it to PYTHONPATH." * is_missing
        raise SkyablateError(f"{key}: cannot import {config['_target_']}: {cause}{hint}") from None

    parameters = inspect.signature(partial.func).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in partial.keywords:
            if name not in parameters:
                raise SkyablateError(f"there is no key '{key}.{name}'.{format_suggestion(name, parameters)}")

    def call_target(*arguments: Any, **keywords: Any) -> Any:
        try:
            return partial(*arguments, **keywords)
        except (TypeError, ValueError) as error:
            bound_arguments = ", ".join(f"{name}={value}" for name, value in partial.keywords.items())
            raise SkyablateError(f"{key} ({bound_arguments}): {collapse_whitespace(error)}") from error

    return call_target


def _protect_strings(value: Any) -> Any:
    """Replace each string with `${` in the resolved `value` by a config that builds that string.

    Escaping would not suffice: `instantiate` resolves its config in place, and then again as it reads each value.
    """
    if isinstance(value, dict):
        return {key: _protect_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_protect_strings(item) for item in value]
    if isinstance(value, str) and "${" in value:
        errors = "surrogateescape"
        return {"_target_": "urllib.parse.unquote", "string": quote(value, errors=errors), "errors": errors}
    return value
