"""Lightning's `WandbLogger` on a `WandbSession`, with a job's epoch history and result."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import wandb
from pytorch_lightning.loggers import WandbLogger

from skyablate.data.decoding import decode_image
from skyablate.records import Detections, Record
from skyablate.runs.job import Job
from skyablate.training.loggers.wandb_session import WandbSession
from skyablate.training.loggers.wandb_state import STEP_KEY

# Summary keys with the epoch and the columns of the last logged row. A continued online run reads them back.
LAST_EPOCH_KEY, LAST_COLUMNS_KEY = "history/last_epoch", "history/last_columns"


class GuardedProxy:
    """Forwards every access to `get_target()`, a W&B run or its summary or config, through `session.call`."""

    def __init__(self, session: WandbSession, get_target: Callable[[], Any]) -> None:
        vars(self).update(_session=session, _get_target=get_target)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in ("summary", "config"):
            return GuardedProxy(self._session, lambda: getattr(self._get_target(), name))
        if callable(getattr(type(self._get_target()), name, None)):
            return partial(self._call_method, name)
        return self._session.call(lambda: getattr(self._get_target(), name), propagated=(AttributeError,))

    def __setattr__(self, name: str, value: Any) -> None:
        self._call_method("__setattr__", name, value)

    def __getitem__(self, key: str) -> Any:
        return self._session.call(lambda: self._get_target()[key])

    def __setitem__(self, key: str, value: Any) -> None:
        self._call_method("__setitem__", key, value)

    def __contains__(self, key: str) -> bool:
        return key in (self._call_method("keys") or ())

    def _call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._session.call(lambda: getattr(self._get_target(), name)(*args, **kwargs))


class GuardedWandbLogger(WandbLogger):
    """A `WandbLogger` whose methods and `experiment` neither raise nor block indefinitely when W&B fails."""

    def __init__(self, session: WandbSession, job: Job) -> None:
        experiment: Any = GuardedProxy(session, lambda: session.run)
        super().__init__(save_dir=job.run.path, project=job.settings.wandb.project, experiment=experiment)
        self._session, self._job = session, job
        self._last_epoch = 0
        self._last_columns: list[str] | None = None  # None means that the last row is complete
        self._defined_columns = {"epoch", "lr"}  # these are also logged by step
        self._call_if_enabled(self._initialize_run)

    def log_history(self, rows: Sequence[Mapping[str, float]]) -> None:
        """Log the values of `rows` that the W&B run lacks: new epochs, and columns added to the last logged epoch."""
        for row in rows:
            if row["epoch"] > self._last_epoch:
                self._call_if_enabled(self._log_row, row, list(row))
            elif row["epoch"] == self._last_epoch and self._last_columns is not None:
                new_columns = [column for column in row if column not in self._last_columns]
                if new_columns:
                    self._call_if_enabled(self._log_row, row, ["epoch", *new_columns])

    def log_result(self, result: Mapping[str, Any], detections: Sequence[Detections]) -> None:
        """Log `result` as the summary, and the images and weights that the `wandb` settings request."""
        self._call_if_enabled(self._log_summary, result)
        settings = self._job.settings.wandb
        pairs = zip(self._job.scored.records[: settings.images], detections, strict=False)
        # One call per image, so that the timeout does not limit `wandb.images`.
        images = [self._call_if_enabled(self._build_image, *pair, result["confidence"] or 0) for pair in pairs]
        if images := [image for image in images if image is not None]:
            self.experiment.log({"detections": images})
        if settings.log_model:
            self._call_if_enabled(self._log_weights, result)

    def _call_if_enabled(self, method: Callable[..., Any], *args: Any) -> Any:
        return None if self._session.mode == "disabled" else self._session.call(partial(method, *args))

    def _initialize_run(self) -> None:
        run = self._session.run
        run.define_metric(STEP_KEY)
        run.define_metric("*", step_metric=STEP_KEY)
        if run.resumed:
            # Version 0.3.1 logged only complete epoch rows, so its summary's "epoch" is the last one.
            self._last_epoch = run.summary.get(LAST_EPOCH_KEY, run.summary.get("epoch", 0))
            self._last_columns = run.summary.get(LAST_COLUMNS_KEY)
        run.summary[LAST_EPOCH_KEY] = self._last_epoch

    def _log_row(self, row: Mapping[str, float], columns: Sequence[str]) -> None:
        run = self._session.run
        for column in set(columns) - self._defined_columns:
            run.define_metric(column, step_metric="epoch")
        self._defined_columns.update(columns)
        run.log({column: row[column] for column in columns})
        self._last_epoch, self._last_columns = int(row["epoch"]), list(row)
        run.summary.update({LAST_EPOCH_KEY: self._last_epoch, LAST_COLUMNS_KEY: self._last_columns})

    def _log_summary(self, result: Mapping[str, Any]) -> None:
        ap50_by_class = dict(zip(result["classes"], result["ap50_per_class"], strict=True))
        self._session.run.summary.update({**result, "ap50": ap50_by_class})

    def _log_weights(self, result: Mapping[str, Any]) -> None:
        metadata = {key: result[key] for key in ("classes", "map50", "map50_95")}
        artifact = wandb.Artifact(f"model-{self._job.run.id}", type="model", metadata=metadata)
        # The final weights do not change, so W&B needs no staged or cached copy.
        artifact.add_file(str(self._job.run.weights.absolute()), policy="immutable", skip_cache=True)
        self._session.run.log_artifact(artifact)

    def _build_image(self, record: Record, detections: Detections, min_score: float) -> wandb.Image:
        columns = detections.boxes.tolist(), detections.scores.tolist(), detections.labels.tolist()
        boxes = [
            {
                "position": dict(zip(("minX", "minY", "maxX", "maxY"), box, strict=True)),
                "domain": "pixel",
                "class_id": label,
                "scores": {"score": score},
            }
            for box, score, label in zip(*columns, strict=True)
            if score >= min_score
        ]
        overlay = {"detections": {"box_data": boxes, "class_labels": dict(enumerate(self._job.scored.classes))}}
        image = decode_image(record.image.path, self._job.settings.raster)
        return wandb.Image(image, caption=record.name, boxes=overlay, file_type="jpg")
