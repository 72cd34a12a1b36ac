"""Gives a job with `weights=` the architecture of those weights, in the groups that the user has not set."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from skyablate.config.composer import Composer
from skyablate.config.overrides import get_override_key
from skyablate.config.schema import Settings
from skyablate.inference.checkpoint_recognition import read_checkpoint_overrides
from skyablate.runs.job import find_source_run, warn_once
from skyablate.runs.run_code import MODEL_GROUPS
from skyablate.runs.run_directory import RunDirectory
from skyablate.studies.workers import preload_training
from skyablate.utils.files import get_file_stamp

SIZE_KEYS = ("narrow", "max_depth")  # of `budget`


def compose_with_weights(composer: Composer, overrides: Sequence[str]) -> Settings:
    """Compose `overrides`. With `weights=` and without `model=`, the model of the weights supplies the defaults."""
    settings = composer.compose_settings(overrides)
    if settings.weights is None:
        return settings
    has_model = "model" in map(get_override_key, overrides)
    if run := find_source_run(settings):
        source = _read_run_settings(run, *get_file_stamp(run.config))
    elif has_model or (path := Path(settings.weights).expanduser().absolute()).suffix == ".safetensors":
        return settings
    else:
        source_overrides = read_checkpoint_overrides(path, preload=preload_training)
        source = composer.compose_settings(["budget=paper", *source_overrides])
    if not has_model:
        settings = _inherit_architecture(composer, overrides, source)
        warn_once(f"weights={settings.weights} brings its architecture: {_describe_model(composer, source)}.")
    if replacements := _list_replacements(source, settings):
        advice = " Omit model= to keep the architecture of the weights." if has_model else ""
        warn_once(f"weights={settings.weights}: the new model drops {', '.join(replacements)}.{advice}")
    return settings


@cache
def _read_run_settings(run: RunDirectory, *file_stamp: int) -> Settings:
    return run.read_settings()


def _inherit_architecture(composer: Composer, overrides: Sequence[str], source: Settings) -> Settings:
    def select_source_options(groups: Sequence[str]) -> list[str]:
        # A user's option may be unavailable now. Its stored values suffice.
        options = {group: source.options.get(group, "") for group in groups}
        return [f"{group}={option}" for group, option in options.items() if composer.has_option(group, option)]

    # An option that the user replaces takes along those that it selects, as a neck does its fusion.
    preset = select_source_options(["model"])
    user_groups = [group for group in MODEL_GROUPS if group in map(get_override_key, overrides)]
    source_choices = composer.read_choices([*preset, *select_source_options(user_groups)])
    user_choices = composer.read_choices([*preset, *overrides])
    inherited_groups = [
        group for group in MODEL_GROUPS if group not in user_groups and user_choices[group] == source_choices[group]
    ]
    values = source.model_dump()
    defaults: dict[str, Any] = {group: values[group] for group in inherited_groups}
    defaults |= {f"budget.{key}": values["budget"][key] for key in SIZE_KEYS}
    settings = composer.compose_settings([*preset, *select_source_options(inherited_groups), *overrides], defaults)
    options = {group: source.options[group] for group in ("model", *inherited_groups) if group in source.options}
    return settings.model_copy(update={"options": settings.options | options})


def _describe_model(composer: Composer, settings: Settings) -> str:
    """Return the preset of `settings`, and the options that differ from it, as overrides."""
    preset = f"model={settings.options['model']}"
    choices = composer.read_choices([preset] if composer.has_option("model", settings.options["model"]) else [])
    groups = [group for group in MODEL_GROUPS if settings.options.get(group, choices[group]) != choices[group]]
    narrowing = [f"budget.narrow={settings.budget.narrow:g}"] if settings.budget.narrow != 1 else []
    return " ".join([preset, *(f"{group}={settings.options[group]}" for group in groups), *narrowing])


def _list_replacements(source: Settings, settings: Settings) -> list[str]:
    """Return one phrase for each part of `source` that `settings` builds otherwise. An added part is none."""
    phrases = []
    for group in MODEL_GROUPS:
        is_used = getattr(source, "attention" if group == "placement" else group)
        if (
            is_used
            and getattr(source, group) != getattr(settings, group)
            and (group != "placement" or settings.attention)
        ):
            old_option, new_option = source.options.get(group), settings.options[group]
            phrases.append(
                f"{group}={old_option} for {new_option}" if old_option != new_option else f"its settings of {group}"
            )
    return phrases
