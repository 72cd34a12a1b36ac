"""A user's own loggers, and an attention module that kills wandb-core during training."""

from pathlib import Path

import psutil
from pytorch_lightning.loggers import Logger
from torch import nn


class TextLogger(Logger):
    """Appends what it receives to a file in `save_dir`."""

    name, version = "text", 0

    def __init__(self, save_dir, api_key=None):
        self.path = Path(save_dir, "logged.txt")

    def log_hyperparams(self, params):
        self.log_metrics({"run_id": params["run_id"]})

    def log_metrics(self, metrics, step=None):
        with self.path.open("a") as file:
            print(metrics, file=file)


class UninstalledLogger(TextLogger):
    def __init__(self):
        raise ModuleNotFoundError("No module named 'tracker'")


class ServiceKiller(nn.Module):
    """Attention that kills the wandb-core of its own process in a training step."""

    def __init__(self, channels):
        super().__init__()

    def forward(self, x):
        if self.training:
            for process in find_wandb_cores():
                process.kill()
        return x


def find_wandb_cores():
    """Return the wandb-core processes that this process started."""
    return [child for child in psutil.Process().children() if child.name() == "wandb-core"]
