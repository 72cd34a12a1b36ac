"""Builds Lightning's Trainer from the groups `trainer` and `callbacks`."""

import logging
import warnings
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import LightningEnvironment

from skyablate.config.instantiate import instantiate_partial
from skyablate.config.schema import Settings
from skyablate.errors import SkyablateError
from skyablate.training.callbacks import (
    EmaCallback,
    FreezeBatchNormCallback,
    NanCheckCallback,
    ValidationScheduleCallback,
)
from skyablate.training.checkpoint import AtomicCheckpointIO, build_checkpoint_callback
from skyablate.training.distributed import DistributedContext
from skyablate.training.module import DetectorModule
from skyablate.utils.progress import Reporter

# Lightning's advice about choices that are deliberate here.
IGNORED_WARNINGS = (
    ".*does not have many workers",
    ".*exists and is not empty",
    r".*module\(s\) in eval mode",
    ".*resuming from a checkpoint that ended before the epoch ended",
    ".*is smaller than the logging interval",
    ".*It is recommended to use .*sync_dist=True",
    ".*GPU available but not used",
    ".*The dirpath has changed",
    ".*The `srun` command is available",
    r".*isinstance\(treespec, LeafSpec\)",
)
# The profiler's report and the reason for an early stop belong on the terminal, and not only in the run's log.
FORWARDED_LOGGERS = ("pytorch_lightning.profilers", "pytorch_lightning.callbacks.early_stopping")
BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end", "on_after_backward", "on_before_optimizer_step")


def build_trainer(
    module: DetectorModule,
    context: DistributedContext,
    observers: list[Callback],
    loggers: list[Logger],
    checkpoint_path: Path,
) -> Trainer:
    """Return a Trainer with the built-in callbacks, then `observers`, then the callbacks that the settings name."""
    settings = module.settings
    validation_schedule = ValidationScheduleCallback(settings.epochs, settings.validations)
    frozen_fraction = settings.crops.frozen_norms if settings.crops else 0
    user_callbacks = build_user_callbacks(settings)
    module.has_batch_callbacks = any(
        getattr(type(callback), hook) is not getattr(Callback, hook)
        for callback in user_callbacks
        for hook in BATCH_HOOKS
    )
    return Trainer(
        **context.get_trainer_arguments(),
        **build_trainer_arguments(settings),
        max_epochs=settings.epochs,
        check_val_every_n_epoch=validation_schedule.disabled_interval,
        callbacks=[
            module.progress,
            module.schedule,
            EmaCallback(settings.schedule.ema_decay, settings.schedule.ema_ramp_updates),
            *([FreezeBatchNormCallback(frozen_fraction)] if frozen_fraction else []),
            NanCheckCallback(),
            validation_schedule,
            *observers,
            *user_callbacks,
            build_checkpoint_callback(checkpoint_path),
        ],
        # Naming the environment keeps Lightning from reading a cluster's variables as a multi-process run.
        plugins=[AtomicCheckpointIO(), LightningEnvironment()],
        use_distributed_sampler=False,
        logger=loggers or False,
        default_root_dir=checkpoint_path.parent,
    )


def build_trainer_arguments(settings: Settings) -> dict[str, Any]:
    """Return the `trainer` group as keyword arguments. A profiler with a `_target_` is instantiated."""
    defaults = {"num_sanity_val_steps": 0, "enable_progress_bar": False, "enable_model_summary": False}
    arguments = defaults | {
        name: instantiate_partial(f"trainer.{name}", value)() if isinstance(value, dict) else value
        for name, value in settings.trainer.items()
    }
    # Lightning would rebuild the loader without shuffling. The data module repeats its first epoch instead.
    if batch_limit := arguments.pop("overfit_batches", 0):
        arguments |= {"limit_train_batches": batch_limit, "limit_val_batches": batch_limit}
    return arguments


def build_user_callbacks(settings: Settings) -> list[Callback]:
    """Instantiate the `callbacks` group, in the order of its keys."""
    callbacks = []
    for name, config in settings.callbacks.items():
        arguments = {key: value for key, value in config.items() if key != "observer"}
        callbacks.append(instantiate_partial(f"callbacks.{name}", arguments)())
        if not isinstance(callbacks[-1], Callback):
            raise SkyablateError(f"callbacks.{name}: {config['_target_']} is not a pytorch_lightning.Callback.")
    return callbacks


def filter_lightning_messages(reporter: Reporter) -> None:
    """Silence Lightning's tips and the `IGNORED_WARNINGS`, and send the `FORWARDED_LOGGERS` to `reporter`."""

    class ReporterHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            reporter.report_message(record.getMessage())

    for message in IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", message)
    logging.getLogger("pytorch_lightning.utilities.rank_zero").setLevel(logging.WARNING)
    for logger in map(logging.getLogger, FORWARDED_LOGGERS):
        logger.handlers, logger.propagate = [ReporterHandler()], False
