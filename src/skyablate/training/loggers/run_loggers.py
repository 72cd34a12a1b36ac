"""Builds the Lightning loggers of one job from `settings.logger`."""

import inspect
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.utils import get_object
from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger

from skyablate.config.instantiate import instantiate_partial
from skyablate.config.schema import Settings
from skyablate.errors import SkyablateError, format_error
from skyablate.records import Detections
from skyablate.runs.job import Job
from skyablate.training.loggers.wandb_logger import GuardedWandbLogger
from skyablate.training.loggers.wandb_session import open_session
from skyablate.training.loggers.wandb_state import find_wandb_loggers
from skyablate.utils.progress import Reporter

# The arguments of `wandb.init` that `logger.wandb.*` may set. The `wandb.*` keys and the run determine the others.
WANDB_INIT_ARGUMENTS = ("name", "notes", "job_type")


@dataclass(frozen=True)
class RunLoggers:
    """The `loggers` for the Trainer, and the logging of values that do not pass through `self.log`."""

    loggers: list[Logger]
    hyperparameters: dict[str, Any]

    def log_history(self, rows: Sequence[Mapping[str, float]]) -> None:
        """Log to W&B the values that it lacks of `rows`, which are all rows of curves.csv so far."""
        for logger in self.loggers:
            if isinstance(logger, GuardedWandbLogger):
                logger.log_history(rows)

    def log_result(self, result: Mapping[str, Any], detections: Sequence[Detections]) -> None:
        """Log the content of result.json. A user's own logger is skipped, because the Trainer has finalized it."""
        scalars = {f"result/{key}": value for key, value in result.items() if _is_number(value)}
        for logger in self.loggers:
            if isinstance(logger, GuardedWandbLogger):
                logger.log_result(result, detections)
            elif isinstance(logger, TensorBoardLogger):
                # TensorBoard's HPARAMS table shows only hyperparameters that are logged together with metrics.
                logger.log_hyperparams(self.hyperparameters, scalars)
                logger.finalize("success")
            elif isinstance(logger, CSVLogger):
                logger.log_metrics(scalars)
                logger.save()


@contextmanager
def open_loggers(job: Job, reporter: Reporter) -> Iterator[RunLoggers]:
    """Yield the loggers of `job`. The W&B run is marked as failed if the block raises; W&B errors never propagate."""
    settings = job.settings
    # A logger's arguments can hold credentials, which must not reach another logger's service.
    hyperparameters = {**settings.model_dump(exclude={"logger"}), "run_id": job.run.id}
    loggers: list[Logger] = []
    with ExitStack() as stack:
        for name in settings.logger:
            if name not in find_wandb_loggers(settings):
                loggers.append(_build_logger(settings, name, job.run.path))
                loggers[-1].log_hyperparams(hyperparameters)
                continue
            wandb_settings = settings.wandb.model_copy(update={"mode": "disabled"} if settings.is_debugging else {})
            init_arguments: dict[str, Any] = {
                "name": job.label,
                "group": job.group,
                "config": hyperparameters,
                "tags": ["demo"] if settings.is_demo else [],
                **_get_wandb_arguments(settings, name),
            }
            session = stack.enter_context(open_session(wandb_settings, job.run.path, reporter, **init_arguments))
            if session.run is not None:
                loggers.append(GuardedWandbLogger(session, job))
        yield RunLoggers(loggers, hyperparameters)


def check_loggers(settings: Settings) -> None:
    """Raise `SkyablateError` if a config in `settings.logger` cannot be instantiated. This does not start W&B."""
    wandb_names = find_wandb_loggers(settings)
    if len(wandb_names) > 1:
        raise SkyablateError(f"logger.{wandb_names[0]} and logger.{wandb_names[1]} are both a WandbLogger. Remove one.")
    for name in settings.logger:
        if name in wandb_names:
            _get_wandb_arguments(settings, name)
        else:
            with tempfile.TemporaryDirectory(prefix="skyablate-") as save_directory:
                _build_logger(settings, name, Path(save_directory))


def _build_logger(settings: Settings, name: str, save_directory: Path) -> Logger:
    """Instantiate `settings.logger[name]`, with `save_directory` as the default of its `save_dir` parameter."""
    key, config = f"logger.{name}", settings.logger[name]
    construct = instantiate_partial(key, config)
    needs_save_dir = "save_dir" in inspect.signature(get_object(config["_target_"])).parameters.keys() - config.keys()
    try:
        logger = construct(save_dir=str(save_directory)) if needs_save_dir else construct()
    except SkyablateError:
        raise
    except Exception as error:  # for example, the package of a third-party logger is not installed
        raise SkyablateError(f"{key}: {format_error(error)}") from error
    if not isinstance(logger, Logger):
        raise SkyablateError(f"{key}: {config['_target_']} is not a pytorch_lightning.loggers.Logger.")
    return logger


def _get_wandb_arguments(settings: Settings, name: str) -> dict[str, str]:
    """Return the validated arguments for `wandb.init` from `settings.logger[name]`."""
    arguments = {key: str(value) for key, value in settings.logger[name].items() if key != "_target_"}
    for key in arguments:
        if key not in WANDB_INIT_ARGUMENTS:
            raise SkyablateError(
                f"there is no key 'logger.{name}.{key}'. That logger accepts {', '.join(WANDB_INIT_ARGUMENTS)}; "
                f"its other settings are {', '.join(f'wandb.{field}' for field in type(settings.wandb).model_fields)}."
            )
    return arguments


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
