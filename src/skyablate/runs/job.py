"""The settings, data and directory of one run, resolved before training starts."""

import hashlib
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from pathlib import Path

from skyablate.config.instantiate import instantiate_partial
from skyablate.config.schema import Settings
from skyablate.config.user_code import UserModule, collect_user_modules, hash_modules
from skyablate.data.crowd_masking import mask_crowds
from skyablate.data.images import describe_conversion
from skyablate.data.labels import merge_classes
from skyablate.data.overlap import Overlap, separate_splits
from skyablate.errors import SkyablateError
from skyablate.records import Split
from skyablate.runs.damage import find_damage
from skyablate.runs.provenance import Attempt, read_attempts
from skyablate.runs.run_code import (
    RUNTIME_IMPORTS_KEY,
    find_changed_module,
    has_user_code,
    list_model_targets,
    list_result_targets,
    select_code,
    select_run_code,
)
from skyablate.runs.run_directory import RunDirectory
from skyablate.runs.run_id import compute_run_id, hash_crowd_annotations, hash_split
from skyablate.runs.store import find_finished_run
from skyablate.utils.files import hash_file
from skyablate.utils.precision import PRECISIONS, resolve_auto_precision

# Debugging runs go into this subdirectory of the store, where no listing, report or resume finds them.
DEBUG_DIRECTORY = "debug"


@dataclass(frozen=True)
class Job:
    label: str
    group: str  # the study or sweep that the job belongs to
    settings: Settings  # `precision` is never auto
    train: Split  # with crowd regions blanked
    scored: Split
    inputs: dict[str, str]  # digests of the data, the initial weights and the user's code
    run: RunDirectory
    overlap: Overlap  # what `scored` shared with train, before those images were left out of `train`
    user_modules: Mapping[str, UserModule] = field(default_factory=dict)  # as they were when the job was planned
    code_directory: Path | None = None  # where `code=stored` imports them from
    is_precision_automatic: bool = False
    legacy_recipe_id: str | None = None  # set if `run` has an id of release 0.3.1 that this release would not compute

    @property
    def recipe_id(self) -> str:
        """An id shared by the jobs that differ only in their seed."""
        return self.legacy_recipe_id or compute_run_id(self.settings.model_copy(update={"seed": 0}), self.inputs)

    @property
    def is_pending(self) -> bool:
        """Whether the run needs an attempt: it is unfinished, damaged, or a debugging run."""
        return self.settings.is_debugging or not self.run.is_finished or find_damage(self.run) is not None

    def select_code(self) -> None:
        """Make this process import the job's version of the user's modules."""
        select_code(list_result_targets(self.settings), self.code_directory)


@dataclass(frozen=True)
class ProcessPlacement:
    """Where one process runs: as `rank` of the job that occupies `slot`, of the machine's `slot_count` slots."""

    slot: int
    slot_count: int
    gpu_index: int | None  # of rank 0; None assigns GPUs to slots round-robin
    rank: int
    rendezvous_file: str  # shared by the job's ranks
    lock_directory: str  # shared by the command's jobs


@dataclass(frozen=True)
class GpuMemory:
    """The GPU memory that the preflight measured."""

    required_bytes: int  # by the largest job, without its CUDA context
    free_bytes: dict[int, int]  # by index, for each GPU that the jobs may use


def read_split(settings: Settings, name: str) -> Split:
    """Read the split `name` of `settings.data`, and apply `classes.merge`."""
    split = instantiate_partial("data", settings.data_reader)(name)
    for note in split.notes:
        warn_once(note)
    return merge_classes(split, settings.classes.merge) if settings.classes.merge else split


def select_fraction(split: Split, fraction: float) -> Split:
    """Return `fraction` of the images of `split`, at least one, in their original order.

    Images are ranked by a hash of their name, so all rows and seeds share a subset, and a smaller subset is contained
    in every larger one.
    """
    ranked = sorted(split.records, key=lambda record: hashlib.sha256(os.fsencode(record.name)).digest())
    selected_names = {record.name for record in ranked[: max(round(fraction * len(ranked)), 1)]}
    return replace(split, records=tuple(record for record in split.records if record.name in selected_names))


@cache
def warn_once(message: str) -> None:
    print(message, file=sys.stderr)


class JobFactory:
    """Creates jobs. Each split is read and hashed once, however many jobs use it."""

    def __init__(self, is_slurm: bool = False) -> None:
        self._is_slurm = is_slurm
        self._data: dict[str, tuple[Split, Split, dict[str, str], Overlap]] = {}

    def __call__(self, label: str, group: str, settings: Settings) -> Job:
        source_run = find_source_run(settings)
        user_modules, code_directory = _select_job_code(settings, source_run)
        key = json.dumps([settings.data, settings.classes.merge, settings.raster.model_dump(), settings.split])
        if key not in self._data:
            self._data[key] = _load_data(settings)
        train, scored, digests, overlap = self._data[key]
        inputs = dict(digests)
        if settings.weights is not None:
            weights = source_run.weights if source_run else Path(settings.weights).expanduser().absolute()
            settings = settings.model_copy(update={"weights": str(weights)})
            inputs["weights"] = hash_file(weights)
        if user_modules:
            inputs["code"] = hash_modules(user_modules)
        if is_automatic := settings.precision == "auto":
            precision = resolve_auto_precision(settings.device, settings.devices, self._is_slurm)
            settings = settings.model_copy(update={"precision": precision})
        run = _locate_run(settings, inputs)
        job = Job(label, settings.wandb.group or group, settings, train, scored, inputs, run, overlap)
        job = replace(
            job, user_modules=user_modules, code_directory=code_directory, is_precision_automatic=is_automatic
        )
        if not run.path.exists():
            return _adopt_legacy_run(job)
        _check_runtime_imports(job)
        return job


def _load_data(settings: Settings) -> tuple[Split, Split, dict[str, str], Overlap]:
    """Return the train split without the scored split's images, the scored split, their digests and their overlap."""
    train = select_fraction(read_split(settings, "train"), settings.data.get("fraction", 1))
    scored = read_split(settings, settings.split)
    for split in (train, scored):
        if not split.has_boxes:
            raise SkyablateError(f"the {split.name} split of {settings.data.get('root', 'the data')} has no boxes.")
    train, overlap = separate_splits(train, scored)
    if overlap.images:
        warn_once(f"Training leaves out {overlap.images:,} images that are also in {settings.split}.")
    digests = {}
    for role, split in (("train", train), ("scored", scored)):
        digests[role] = hash_split(split)
        if crowd_digest := hash_crowd_annotations(split):
            digests[f"{role}_marks"] = crowd_digest
        if conversion := describe_conversion([record.image for record in split.records], settings.raster):
            digests[f"{role}_raster"] = conversion
    return mask_crowds(train, settings.raster), scored, digests, overlap


def find_source_run(settings: Settings) -> RunDirectory | None:
    """Return the finished run that `settings.weights` names, or None if it is unset or a file outside a run."""
    if settings.weights is None:
        return None
    path = Path(settings.weights).expanduser()
    is_run_file = path.name == RunDirectory.checkpoint.name or (
        path.name == RunDirectory.weights.name and RunDirectory(path.parent).is_finished
    )
    if path.is_file() and not is_run_file:
        return None
    try:
        return find_finished_run(str(path.parent) if path.is_file() else settings.weights, Path(settings.store))
    except SkyablateError as error:
        raise SkyablateError(f"weights: {error}") from None


def _select_job_code(settings: Settings, source_run: RunDirectory | None) -> tuple[dict[str, UserModule], Path | None]:
    """Return the user's modules of a job, and the directory that they are imported from with `code=stored`."""
    code_directory = None
    if source_run:
        select_run_code(source_run, list_model_targets(settings), settings.code)
        code_directory = source_run.code if settings.code == "stored" else None
    return select_code(list_result_targets(settings), code_directory), code_directory


def _locate_run(settings: Settings, inputs: dict[str, str]) -> RunDirectory:
    parent_directory = Path(settings.store, DEBUG_DIRECTORY) if settings.is_debugging else Path(settings.store)
    return RunDirectory(parent_directory / compute_run_id(settings, inputs))


def _adopt_legacy_run(job: Job) -> Job:
    """Return the new `job` with the equal run of release 0.3.1, which hashed the word `auto` and no code, if any.

    Otherwise, report a stored run that differs only in its precision or its anchor policy.
    """
    if not job.run.path.parent.is_dir():
        return job
    legacy_inputs = {key: digest for key, digest in job.inputs.items() if key != "code"}
    policies = dict.fromkeys([job.settings.anchors, "coverage"])
    near_misses = []
    for anchors, hashed_precision in product(policies, ("auto", *PRECISIONS)):
        settings = job.settings.model_copy(update={"anchors": anchors, "precision": hashed_precision})
        for inputs in (job.inputs, legacy_inputs)[: 1 + bool(job.user_modules)]:
            attempts = read_attempts(run := _locate_run(settings, inputs))
            if not attempts or (inputs is legacy_inputs and not _has_same_code(attempts, job.user_modules)):
                continue
            stored_values = {"anchors": anchors, "precision": attempts[0]["precision"]}
            changes = [f"{key}={value}" for key, value in stored_values.items() if value != getattr(job.settings, key)]
            if not changes:
                recipe_id = compute_run_id(settings.model_copy(update={"seed": 0}), inputs)
                return replace(job, run=run, legacy_recipe_id=recipe_id)
            near_misses.append(" ".join(changes))
    if near_misses:
        warn_once(f"The store has runs that match except for {near_misses[0]}. Add that to reuse or resume them.")
    return job


def _has_same_code(attempts: list[Attempt], modules: Mapping[str, UserModule]) -> bool:
    return all(has_user_code(attempt) and not find_changed_module(attempt, modules) for attempt in attempts)


def _check_runtime_imports(job: Job) -> None:
    """Raise if a module has changed that the run imported by a computed name, which its id cannot cover."""
    for attempt in read_attempts(job.run) if job.user_modules else ():
        if module := find_changed_module(attempt, collect_user_modules(attempt.get(RUNTIME_IMPORTS_KEY, []))):
            raise SkyablateError(
                f"{module.path} differs from the code that trained run {job.run.id}. Import it with an import "
                "statement, which makes it part of the run id."
            )
