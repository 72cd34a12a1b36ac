"""Another tool's detections as a study row. Each seed's files are scored into `<store>/external/<id>/`.

That directory has the `config.yaml`, `result.json`, `detections.npz` and `splits/` of a run, so that a report reads it
like one, and needs the original files no more. Its config gives only the data and the scoring settings.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skyablate.config.schema import Settings
from skyablate.data.detection_files import save_detections
from skyablate.data.external_detections import hash_detections, read_external_detections, read_label_classes
from skyablate.errors import SkyablateError, format_error, format_truncated_list
from skyablate.metrics.scoring import score
from skyablate.records import Detections
from skyablate.runs.job import warn_once
from skyablate.runs.run_directory import RunDirectory
from skyablate.runs.store import EXTERNAL_DIRECTORY, require_writable
from skyablate.studies.class_order import find_permuted_classes
from skyablate.studies.rescoring import Rescored, read_rescored, write_rescored
from skyablate.studies.splits import ScoredSplit, SplitReader
from skyablate.studies.study import Study, StudyRow

MIN_TOP_K = 100  # the fewest boxes per image that DETR-like detectors keep, which apply no confidence threshold


@dataclass(frozen=True)
class ExternalRun:
    """The detections of one seed of the external `row`."""

    study: Study
    row: StudyRow
    index: int  # into the row's lists of paths
    settings: Settings
    run: RunDirectory

    @property
    def stored_id(self) -> str:
        """The path of `run` relative to the store, as a manifest lists it."""
        return f"{EXTERNAL_DIRECTORY}/{self.run.id}"

    def get_path(self, split: str) -> Path:
        return Path(self.study.directory or ".") / Path(self.row.paths_by_split[split][self.index]).expanduser()


def plan_external_row(study: Study, row: StudyRow, settings: Settings, split_reader: SplitReader) -> list[ExternalRun]:
    """Return one run per seed of `row`. `settings` are the study's shared settings. Reads no detections."""
    if settings.split not in row.paths_by_split:
        raise SkyablateError(describe_missing_split(settings.split))
    val = split_reader.read_whole_split(settings, "val")
    scoring = settings.scoring.model_dump(include={"max_detections", "confidence", "common_false_rate"})
    runs = []
    for index, paths in enumerate(zip(*row.paths_by_split.values(), strict=True)):
        # The id omits the files' content, so that a changed file replaces its scores in every table.
        identity = [study.name, row.name, sorted(paths), row.classes, row.first_class, val.digests, scoring]
        run_id = hashlib.sha256(json.dumps([*identity, settings.is_demo]).encode()).hexdigest()[:12]
        run = RunDirectory(Path(settings.store, EXTERNAL_DIRECTORY, run_id))
        runs.append(ExternalRun(study, row, index, settings.model_copy(update={"split": "val"}), run))
    return runs


def describe_missing_split(split: str) -> str:
    return (
        f"`detections` has no file for the {split} split, and a plain path is for val. Give both, because thresholds "
        f"are chosen on val: `detections: {{val: PATH, {split}: PATH}}`."
    )


def score_external_row(
    runs: Sequence[ExternalRun], splits: Sequence[str], split_reader: SplitReader, *, dry_run: bool = False
) -> Iterator[str]:
    """Score the new and changed files that a row's `runs` have for `splits`, and yield a message for each.

    `splits` starts with val. Stored scores stay valid if their file is gone. `dry_run` only checks the files.
    """
    try:
        digests = {(run.index, split): _get_digest(run, split) for split in splits for run in runs}
        path_by_digest: dict[str, Path] = {}
        for (index, split), digest in digests.items():
            if digest in path_by_digest:
                raise SkyablateError(
                    f"{runs[index].get_path(split)} has the same content as {path_by_digest[digest]}. Each seed and "
                    "each split needs its own detections."
                )
            path_by_digest[digest] = runs[index].get_path(split)
        for (index, split), digest in digests.items():
            if not _is_current(run := runs[index], split, digest, split_reader):
                scored = _get_scored_split(run, split, split_reader)
                detections = _read_detections(run, split, split_reader)
                if not dry_run:
                    map50 = _store_scores(run, scored, detections, digest)
                    yield f"Scored {run.get_path(split)} on {split}: mAP50 {100 * map50:.1f} (external)."
    except (SkyablateError, OSError) as error:
        # The readers' advice names the flags of `skyablate score`.
        message = re.sub(r"--first-class (\d)", r"`first_class: \1`", format_error(error))
        message = message.replace("--classes", "`classes`")
        raise SkyablateError(f"{runs[0].study.name}, row '{runs[0].row.name}': {message}") from None


def update_data_config(run: ExternalRun) -> None:
    """Store the settings of the scored `run` again if they differ, so that reports find a dataset that has moved."""
    with suppress(SkyablateError, OSError):
        if run.run.read_settings().data == run.settings.data:
            return
    with suppress(OSError):  # a read-only store
        run.run.write_settings(run.settings)


def _read_stored(run: ExternalRun, split: str) -> Rescored | None:
    with suppress(SkyablateError):  # a damaged result is replaced
        stored = read_rescored(run.run.path.parent, run.run.id, split)
        return stored if stored and stored.detections.is_file() and "external" in stored.result else None
    return None


def _get_digest(run: ExternalRun, split: str) -> str:
    if split not in run.row.paths_by_split:
        raise SkyablateError(describe_missing_split(split))
    if (path := run.get_path(split)).exists():
        return hash_detections(path)
    if not (stored := _read_stored(run, split)):
        raise SkyablateError(f"the detections {path} do not exist. A relative path starts at the study file.")
    warn_once(f"{path} no longer exists, so '{run.row.name}' keeps the detections that the store has.")
    return str(stored.result["external"]["digest"])


def _is_current(run: ExternalRun, split: str, digest: str, split_reader: SplitReader) -> bool:
    stored = _read_stored(run, split)
    if not stored or stored.result["external"]["digest"] != digest:
        return False
    if split != "val":  # the digest of val is part of the id
        with suppress(SkyablateError, OSError):  # stored scores stay valid if the dataset is gone
            return (
                split_reader.read_scored_split(run.settings, split).digests.items() <= stored.result["inputs"].items()
            )
    return True


def _read_detections(run: ExternalRun, split_name: str, split_reader: SplitReader) -> list[Detections]:
    """Return the detections on the images that are scored, which exclude those that the split shares with train."""
    settings, path = run.settings, run.get_path(split_name)
    split = split_reader.read_split(settings, split_name)
    scored_paths = {record.image.path for record in _get_scored_split(run, split_name, split_reader).split.records}
    label_classes = read_label_classes(settings.options["data"], settings.data)
    if label_classes is None and not run.row.classes:
        warn_once(f"VOC does not number its classes. Assuming {', '.join(split.classes)}; a row's `classes` sets that.")
    detections = read_external_detections(
        path,
        split,
        class_names=run.row.classes,
        first_class=run.row.first_class,
        label_classes=label_classes,
        members_by_class=settings.classes.merge,
    )
    if not run.row.classes and (permuted := find_permuted_classes(split, detections)):
        examples = format_truncated_list([f"'{detected}' on '{labeled}'" for detected, labeled in permuted.items()], 3)
        raise SkyablateError(
            f"the class ids in {path} do not follow the order {format_truncated_list(split.classes, 10)}: most "
            f"detections lie on objects of another class ({examples}). List the detector's class names in its own "
            "order in the row's `classes`, and check `first_class`."
        )
    pairs = zip(split.records, detections, strict=True)
    return [image_detections for record, image_detections in pairs if record.image.path in scored_paths]


def _get_scored_split(run: ExternalRun, name: str, split_reader: SplitReader) -> ScoredSplit:
    if name == "val":
        return split_reader.read_whole_split(run.settings, name)
    return split_reader.read_scored_split(run.settings, name)


def _store_scores(run: ExternalRun, scored: ScoredSplit, detections: Sequence[Detections], digest: str) -> float:
    """Score `detections` at the confidence threshold of val, store them with the scores, and return their mAP50."""
    split, scoring, directory = scored.split, run.settings.scoring, run.run
    require_writable(directory.path)
    is_val = split.name == "val"
    protocols = score(
        split,
        detections,
        max_detections=scoring.max_detections,
        confidence=scoring.confidence if is_val else directory.read_result()["confidence"] or 0.0,
        common_false_rate=scoring.common_false_rate,
    )
    lowest_score = min((float(image.scores.min()) for image in detections if len(image.scores)), default=None)
    counts = {len(image.scores) for image in detections}
    values: dict[str, Any] = {
        "id": directory.id,
        "demo": run.settings.is_demo,
        "split": split.name,
        "images": {split.name: len(split.records)},
        "protocol": "coco",
        "classes": list(split.classes),
        "inputs": scored.digests,
        **protocols.pop("coco"),
        **protocols,
        "excluded_images": scored.excluded_count,
        "provenance": [],
        "external": {
            "row": run.row.name,
            "file": run.get_path(split.name).name,
            "digest": digest,
            "lowest_score": lowest_score,
            "is_top_k": len(detections) > 1 and len(counts) == 1 and min(counts) >= MIN_TOP_K,
        },
    }
    if is_val:
        directory.result.unlink(missing_ok=True)  # written last, so that it never describes other detections
        directory.write_settings(run.settings)
        save_detections(directory.detections, split, detections)
        directory.write_result(values)
    else:
        write_rescored(directory, split, detections, values)
    return float(values["map50"])
