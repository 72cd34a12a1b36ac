"""Resolving a command's `RUN` argument to a model and its settings, and loading the backend that runs it."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from skyablate.config.composer import Composer
from skyablate.config.groups import CONF_DIRECTORY
from skyablate.config.schema import Settings
from skyablate.config.user_code import hash_modules, iterate_targets
from skyablate.errors import SkyablateError
from skyablate.inference.backends.base import InferenceBackend
from skyablate.inference.backends.onnxruntime import OnnxRuntimeBackend
from skyablate.inference.backends.openvino import OpenVinoBackend
from skyablate.inference.checkpoint_recognition import read_checkpoint_overrides
from skyablate.inference.model_card import EXPORT_SUFFIXES, ModelCard, get_val_split, load_cached_data_config
from skyablate.inference.overrides import TRUSTED_TARGET_KEY, InferenceOverrides
from skyablate.runs.damage import find_damage
from skyablate.runs.run_code import list_model_targets, select_code, select_run_code
from skyablate.runs.run_directory import RunDirectory
from skyablate.runs.store import BEST_RUN_NAME, find_best_run, find_finished_run
from skyablate.utils.processes import count_runtime_threads

if TYPE_CHECKING:
    from skyablate.inference.backends.torch import TorchBackend

EVALUATION_KEYS = (
    "split",
    "resolution",
    "raster",
    "data",
    "classes",
    "scoring",
    "batch_size",
    "device",
    "store",
    "code",
)
PREDICTION_KEYS = ("resolution", "raster", "precision", "scoring", "device", "store", "code")
# Evaluation keeps every low-confidence candidate. Prediction uses YOLOv5's thresholds.
PREDICTION_SCORING = {"min_confidence": 0.25, "nms_iou": 0.45, "several_classes": False, "max_detections": 10_000}
DEFAULT_EXPORT_STEM = "model"
# Concurrent images on a subset of the cores each have a higher throughput than sequential images on all cores.
# With more streams than this, the threads wait for the GIL.
MAX_STREAMS = 4


@dataclass(frozen=True)
class ModelSource:
    format: str  # run, checkpoint, onnx or openvino
    path: Path
    settings: Settings  # `data` is empty if the model stores no dataset
    card: ModelCard | None = None  # set for an exported model

    def with_scoring(self, **values: object) -> "ModelSource":
        """Return a copy with `values` in its `scoring` settings."""
        scoring = self.settings.scoring.model_copy(update=values)
        return replace(self, settings=self.settings.model_copy(update={"scoring": scoring}))


def resolve_for_evaluation(
    name: str, store: Path, overrides: Sequence[str], config_dirs: Sequence[Path] = (), needs_train: bool = False
) -> ModelSource:
    """Locate the model `name`, and apply `overrides` to its settings. `needs_train` keeps a train split in new data."""
    parsed = InferenceOverrides(overrides, EVALUATION_KEYS, config_dirs)
    source = _resolve_model(name, store, parsed, {} if needs_train else {"val_share": 0}, {})
    if source.format == "run":
        targets = [*list_model_targets(source.settings), *iterate_targets(source.settings.data)]
        select_run_code(RunDirectory(source.path), targets, source.settings.code)
    return source


def resolve_for_prediction(
    name: str, store: Path, overrides: Sequence[str], confidence: float | None, *, in_process: bool = False
) -> ModelSource:
    """Locate the model `name`, and apply `overrides`. With `in_process`, no child process reads a `.pt` file."""
    scoring = PREDICTION_SCORING if confidence is None else {**PREDICTION_SCORING, "min_confidence": confidence}
    return _resolve_model(name, store, InferenceOverrides(overrides, PREDICTION_KEYS), {}, scoring, in_process)


def require_data(source: ModelSource) -> None:
    if not source.settings.data:
        raise SkyablateError(f"{source.path.name} stores no dataset. Add one, as in: data=visdrone data.root=DIRECTORY")


def load_backend(source: ModelSource, precision: str, image_count: int = 1) -> tuple[InferenceBackend, tuple[str, ...]]:
    """Return the backend and the class names. With `image_count` > 1, it is tuned for throughput, not latency."""
    settings, card, num_threads = source.settings, source.card, count_runtime_threads()
    num_streams = min(image_count, num_threads, MAX_STREAMS)
    if card is None:
        backend, class_names = load_torch_backend(source, precision)
        if num_streams > 1:
            backend.set_num_streams(num_streams)
        return backend, class_names
    if settings.device.startswith("cuda"):
        raise SkyablateError(f"device={settings.device}: skyablate runs exported models on the CPU only.")
    if precision == "fp16":
        raise SkyablateError("precision=fp16: skyablate runs exported models on the CPU, which has no fp16 arithmetic.")
    arguments = source.path, card, settings.scoring, num_threads, num_streams
    if source.format == "openvino":
        return OpenVinoBackend(*arguments, precision), tuple(card.classes)
    if precision == "bf16":
        raise SkyablateError("precision=bf16: ONNX Runtime does not support it on a CPU. Export to OpenVINO instead.")
    return OnnxRuntimeBackend(*arguments), tuple(card.classes)


def load_torch_backend(source: ModelSource, precision: str) -> tuple["TorchBackend", tuple[str, ...]]:
    # Importing torch takes seconds, and an exported model does not need it.
    from skyablate.inference.backends.torch import TorchBackend
    from skyablate.inference.detector_loading import load_source_detector
    from skyablate.utils.device import select_device, select_precision

    detector, class_names = load_source_detector(source)
    precision = select_precision(precision, select_device(source.settings.device))
    return TorchBackend(detector, source.settings.scoring, precision), class_names


def _resolve_model(
    name: str,
    store: Path,
    overrides: InferenceOverrides,
    default_val_split: dict[str, Any],
    scoring: dict[str, Any],
    in_process: bool = False,
) -> ModelSource:
    """`default_val_split` gives `val_share` and `split_seed` for a model that stores none, like a `.pt` checkpoint."""
    model_format, path = _locate_model(name, Path(overrides.store or store).expanduser())
    card = ModelCard.from_file(path) if model_format in EXPORT_SUFFIXES else None
    if card:
        values = Settings.from_stored_dict(card.settings, source=f"{path}: ").model_dump()
        _check_preprocess_is_trusted(path, values["preprocess"], overrides.trusted_target)
        values["data"] = load_cached_data_config(card.data_key)
    elif model_format == "run":
        values = RunDirectory(path).read_settings().model_dump()
    else:
        values = _compose_checkpoint_values(path, in_process)
    val_split = get_val_split(card.val_draw if card else values.get("data", {})) or default_val_split
    settings = overrides.apply_to(values, val_split, scoring)
    if card:
        _check_preprocess_is_unchanged(path, card, settings)
    elif model_format == "run":
        select_run_code(run := RunDirectory(path), list_model_targets(settings), settings.code)
        if damage := find_damage(run):  # to a file that the model does not need
            print(damage, file=sys.stderr)
    return ModelSource(model_format, path, settings, card)


def _compose_checkpoint_values(path: Path, in_process: bool) -> dict[str, Any]:
    """Return the settings of the model in the `.pt` file `path`, without a dataset."""
    overrides = read_checkpoint_overrides(path, in_process=in_process)
    values = Composer().compose_settings(["budget=paper", *overrides]).model_dump()
    return {**values, "data": {}, "options": {**values["options"], "data": ""}}


def _locate_model(name: str, store: Path) -> tuple[str, Path]:
    """Return the format and the path of the model `name`."""
    path = Path(name).expanduser().absolute()
    if name == BEST_RUN_NAME and not path.exists():
        return "run", find_finished_run(str(find_best_run(store).path), store).path
    if path.is_dir() and not RunDirectory(path).config.is_file():
        candidates = (path / f"{DEFAULT_EXPORT_STEM}{suffix}" for suffix in EXPORT_SUFFIXES.values())
        if len(files := list(filter(Path.is_file, candidates))) > 1:
            raise SkyablateError(f"{name} contains two models. Specify one: {' or '.join(map(str, files))}.")
        path = files[0] if files else path
    if not path.is_file():
        return "run", find_finished_run(name, store).path
    for model_format, suffix in {**EXPORT_SUFFIXES, "checkpoint": ".pt"}.items():
        if path.suffix.lower() == suffix:
            return model_format, path
    raise SkyablateError(f"{name} is not a run directory or id, an exported .onnx or .xml file, or a YOLO .pt file.")


def _check_preprocess_is_unchanged(path: Path, card: ModelCard, settings: Settings) -> None:
    modules = select_code(iterate_targets(settings.preprocess), None)
    if modules and card.preprocess_code not in (None, hash_modules(modules)) and settings.code != "current":
        raise SkyablateError(
            f"{' or '.join(str(module.path) for module in modules.values())} differs from the preprocessing code that "
            f"{path} was exported with. Restore it, or add code=current to use the edited code."
        )


def _check_preprocess_is_trusted(path: Path, preprocess: Mapping[str, Any], trusted_target: object) -> None:
    """Reject a `_target_` that is neither built in nor `trusted_target`: it is called, and the file is untrusted."""
    if not preprocess:
        return
    target = preprocess.get("_target_")
    arguments = json.dumps({key: value for key, value in preprocess.items() if key != "_target_"})
    if not isinstance(target, str) or "_target_" in arguments or "${" in arguments:
        raise SkyablateError(
            f"Cannot load {path}: its `preprocess` metadata has a non-string or nested `_target_`, "
            "or a `${...}` interpolation, which could execute code."
        )
    built_in = [
        (yaml.safe_load(file.read_bytes()) or {}).get("_target_") for file in CONF_DIRECTORY.glob("preprocess/*.yaml")
    ]
    if target not in (*built_in, trusted_target):
        raise SkyablateError(
            f"Cannot load {path}: its `preprocess` metadata calls {target}, which is not part of skyablate. "
            f"If you trust that code, add {TRUSTED_TARGET_KEY}={target}"
        )
