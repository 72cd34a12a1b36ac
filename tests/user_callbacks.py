"""Callbacks such as a user would write."""

import json
from pathlib import Path

import numpy as np
from pytorch_lightning import Callback


class MetricsRecorder(Callback):
    """Appends `trainer.callback_metrics` to the file `path` after each validation."""

    def __init__(self, path):
        self.path = Path(path)

    def on_validation_end(self, trainer, pl_module):
        with self.path.open("a") as file:
            print(json.dumps({name: float(value) for name, value in trainer.callback_metrics.items()}), file=file)


class GradientOverflow(Callback):
    """Makes one gradient infinite at the first step, as an overflow in fp16 would."""

    def on_after_backward(self, trainer, pl_module):
        if pl_module.progress.step == 0:
            next(pl_module.detector.parameters()).grad.fill_(float("inf"))


class NumpyState(Callback):
    def state_dict(self):
        return {"best": np.float64(0.5), "history": np.arange(3)}
