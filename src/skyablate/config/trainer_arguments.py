"""Classifies `trainer.*` arguments and callbacks as observers, debugging aids or part of the run id."""

from collections.abc import Mapping
from typing import Any

# Lightning's defaults. An argument with its default value has no effect, and is not hashed.
DEBUGGING_DEFAULTS = {
    "fast_dev_run": False,
    "overfit_batches": 0,
    "limit_train_batches": 1.0,
    "limit_val_batches": 1.0,
    "max_steps": -1,
}
OBSERVER_ARGUMENTS = frozenset(
    ["profiler", "log_every_n_steps", "detect_anomaly", "enable_model_summary", "enable_progress_bar"]
)
HASHED_ARGUMENTS = frozenset(["deterministic", "benchmark", "min_epochs", "min_steps"])
SUPPORTED_ARGUMENTS = sorted({*DEBUGGING_DEFAULTS, *OBSERVER_ARGUMENTS, *HASHED_ARGUMENTS, "num_sanity_val_steps"})
# Arguments that skyablate derives from a config key, because the schedule or the launcher depends on them too.
REPLACEMENT_KEYS = {
    "max_epochs": "epochs",
    "max_time": "minutes",
    "precision": "precision",
    "accelerator": "device",
    **dict.fromkeys(["devices", "strategy", "num_nodes", "sync_batchnorm"], "devices"),
    "accumulate_grad_batches": "schedule.images_per_update",
    **dict.fromkeys(["gradient_clip_val", "gradient_clip_algorithm"], "schedule.clip_norm"),
    **dict.fromkeys(["check_val_every_n_epoch", "val_check_interval"], "validations"),
    "logger": "logger",
    "callbacks": "callbacks",
    "default_root_dir": "store",
}
# Lightning's callbacks that only record. Any other callback counts as an observer only if it has `observer: true`.
OBSERVER_CALLBACKS = frozenset(
    f"pytorch_lightning.callbacks.{name}"
    for name in (
        "DeviceStatsMonitor",
        "LearningRateMonitor",
        "ModelCheckpoint",
        "ModelSummary",
        "RichModelSummary",
        "RichProgressBar",
        "TQDMProgressBar",
    )
)


def is_debugging(trainer: Mapping[str, Any]) -> bool:
    """Return whether `trainer` shortens the run. The type matters: a batch limit of 1 is not the fraction 1.0."""
    values = {name: trainer.get(name) for name in DEBUGGING_DEFAULTS if trainer.get(name) is not None}
    return any(
        value != DEBUGGING_DEFAULTS[name] or (name.startswith("limit_") and isinstance(value, int))
        for name, value in values.items()
    )


def select_hashed_arguments(trainer: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `trainer` that can change a result."""
    hashed_names = HASHED_ARGUMENTS | (DEBUGGING_DEFAULTS.keys() if is_debugging(trainer) else set())
    return {name: value for name, value in trainer.items() if name in hashed_names and value is not None}


def is_observer(callback: Mapping[str, Any]) -> bool:
    """Return whether the `callback` config is known or declared to leave the result unchanged."""
    return bool(callback.get("observer", callback.get("_target_") in OBSERVER_CALLBACKS))
