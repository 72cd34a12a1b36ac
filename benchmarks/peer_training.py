"""Run by `training.py` in the peers' environment: train one peer's YOLOv5s, and time its epochs with callbacks."""

import json
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import peer_setup
import torch
from torch.utils.data import DataLoader


class PeerTraining:
    """One peer's YOLOv5s, trained from scratch on `data.yaml` with its RAM cache and, on a GPU, AMP.

    `hooks` maps callback names, which both peers share, to functions without parameters.
    """

    def __init__(self, peer: str, resolution: int, batch_size: int, epochs: int, device: str) -> None:
        self.is_yolov5, self.batch_size, self.uses_gpu = peer.startswith("yolov5"), batch_size, device != "cpu"
        self.options = {"data": "data.yaml", "imgsz": resolution, "epochs": epochs, "cache": "ram"}
        self.options["project"] = str(Path("peer-runs").absolute())
        self.options["device"] = str(torch.device(device).index or 0) if self.uses_gpu else "cpu"
        self.loader: DataLoader | None = None
        self.map50: float | None = None  # of the latest validation
        self.version: str | None = None

    def train(self, hooks: dict[str, Callable[[], None]], **options: Any) -> None:
        """Train to the end. `options` are arguments of this peer's training command."""
        train = self._train_yolov5 if self.is_yolov5 else self._train_ultralytics
        train(hooks, self.options | options)

    def _train_yolov5(self, hooks: dict[str, Callable[[], None]], options: dict[str, Any]) -> None:
        from yolov5 import __version__, train
        from yolov5.utils import downloads
        from yolov5.utils.callbacks import Callbacks

        self.version, create_dataloader = __version__, train.create_dataloader

        def record_loader(*arguments: Any, **keywords: Any) -> Any:
            loader, dataset = create_dataloader(*arguments, **keywords)
            if keywords.get("augment"):
                self.loader = loader
            return loader, dataset

        def record_map50(values: list, *_: object) -> None:
            self.map50 = float(values[5])  # after three losses, precision and recall

        train.create_dataloader = record_loader
        # Both would download a model, and a failed check disables AMP.
        train.check_amp = lambda _: self.uses_gpu
        train.attempt_download_from_hub = downloads.attempt_download_from_hub = lambda *_, **__: None
        callbacks, arguments_namespace = Callbacks(), train.parse_opt(known=True)
        callbacks.register_action("on_fit_epoch_end", callback=record_map50)
        if options.pop("noval", False):
            # In this release `noval` raises UnboundLocalError, so validation is replaced until the last epoch.
            run_validation = train.validate.run

            def select_validation(epoch: int) -> None:
                train.validate.run = run_validation if epoch + 1 == options["epochs"] else _skip_validation

            callbacks.register_action("on_train_epoch_end", callback=select_validation)
        for name, hook in hooks.items():
            callbacks.register_action(name, callback=lambda *_, hook=hook, **__: hook())
        vars(arguments_namespace).update(
            options, cfg="yolov5s.yaml", weights="", batch_size=self.batch_size, noplots=True
        )
        train.main(arguments_namespace, callbacks)

    def _train_ultralytics(self, hooks: dict[str, Callable[[], None]], options: dict[str, Any]) -> None:
        from ultralytics import YOLO, __version__
        from ultralytics.engine import trainer

        def record_state(active_trainer: Any) -> None:
            # The peer continues after either fallback, and the timings would then not be comparable.
            if active_trainer.batch_size != self.batch_size:
                raise RuntimeError(
                    f"Out of memory: batch size {self.batch_size} was reduced to {active_trainer.batch_size}."
                )
            if options.get("compile") and not hasattr(active_trainer.model, "_orig_mod"):
                raise RuntimeError("compile=True was requested, but the model is not compiled.")
            self.loader, self.map50 = active_trainer.train_loader, active_trainer.metrics.get("metrics/mAP50(B)")

        self.version = __version__
        trainer.check_amp = lambda _: self.uses_gpu  # it would download a model
        if not find_spec("polars"):  # only used to copy the results table into checkpoints
            trainer.BaseTrainer.read_results_csv = lambda _: {}
        model = YOLO("yolov5s.yaml")
        for name in ("on_train_epoch_start", "on_fit_epoch_end"):
            model.add_callback(name, record_state)
        for name, hook in hooks.items():
            model.add_callback(name, lambda _, hook=hook: hook())
        model.train(**options, batch=self.batch_size, pretrained=False, plots=False, close_mosaic=0)


def _skip_validation(data: dict, **_: object) -> tuple:
    """Return zeros in the format of yolov5's `val.run`: the means, two per-class scores, and the timings."""
    return (0.0,) * 7, [0.0] * data["nc"], [0.0] * data["nc"], None


def main() -> None:
    peer, resolution, batch_size, epochs, device = sys.argv[1:]
    timestamps: list[float] = []

    def record_timestamp() -> None:
        torch.set_num_threads(peer_setup.thread_count)
        timestamps.append(time.perf_counter())

    training = PeerTraining(peer, int(resolution), int(batch_size), int(epochs), device)
    training.train(dict.fromkeys(("on_train_epoch_start", "on_train_epoch_end"), record_timestamp))
    seconds = [end - start for start, end in zip(timestamps[::2], timestamps[1::2], strict=True)]
    Path("peer_seconds.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main()
