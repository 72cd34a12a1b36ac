"""What a run's settings and directory record about W&B. This module does not import `wandb`."""

from pathlib import Path
from typing import Literal

from skyablate.config.schema import Settings

Mode = Literal["disabled", "offline", "online"]

STEP_KEY = "trainer/global_step"  # the x-axis of everything that Lightning logs
# Relative to the directory of a session.
ONLINE_ID_FILE = Path("wandb", "online-id.txt")
DISABLED_MARKER_FILE = Path("wandb", "disabled")


def find_wandb_loggers(settings: Settings) -> list[str]:
    """Return the names in `settings.logger` whose `_target_` is Lightning's `WandbLogger`."""
    return [name for name, part in settings.logger.items() if str(part.get("_target_")).endswith(".WandbLogger")]


def read_logged_mode(run_directory: Path) -> Mode:
    """Return the most private mode in which any attempt of the run was logged; offline if there is no record.

    The stored `wandb.mode=auto` does not determine this, because it depends on the environment at training time.
    """
    if (run_directory / DISABLED_MARKER_FILE).exists():
        return "disabled"
    has_offline_run = any(run_directory.glob("wandb/offline-run-*"))
    return "online" if (run_directory / ONLINE_ID_FILE).is_file() and not has_offline_run else "offline"
