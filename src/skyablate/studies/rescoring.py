"""The scores of a finished run's weights on another split, cached in `<run>/splits/<split>/`."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skyablate.data.detection_files import save_detections
from skyablate.errors import SkyablateError, format_error
from skyablate.records import Detections, Split
from skyablate.runs.run_directory import RunDirectory
from skyablate.runs.store import HELD_OUT_SPLITS, require_writable
from skyablate.studies.splits import ScoredSplit, SplitReader
from skyablate.studies.workers import LoadOptions, preload_training, run_scoring
from skyablate.utils.files import hash_file, write_text
from skyablate.utils.processes import call_isolated
from skyablate.utils.progress import Reporter

if TYPE_CHECKING:
    from skyablate.studies.manifest import Manifest

SPLITS_DIRECTORY = "splits"
SCORES_FILE = "scores.json"


@dataclass(frozen=True)
class Rescored:
    result: dict[str, Any]  # the run's `result.json`, with the scores, `split`, `images` and `inputs` of the split
    detections: Path


def read_rescored(store: Path, run_id: str, split: str) -> Rescored | None:
    """Return the result of the run `run_id` on `split`, or None if it is unfinished or has not been scored on it.

    Raises `SkyablateError` if the run's own `result.json` is damaged.
    """
    run = RunDirectory(store / run_id)
    if not run.is_finished:
        return None
    result = run.read_result()
    if result["split"] == split and split not in HELD_OUT_SPLITS:
        return Rescored(result, run.detections)
    directory = run.path / SPLITS_DIRECTORY / split
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads((directory / SCORES_FILE).read_bytes())
        detections = directory / run.detections.name
        if stored["result_digest"] == hash_file(run.result) and detections.is_file():
            return Rescored(result | stored["values"], detections)
    return None


def select_unscored_runs(
    store: Path, manifest: "Manifest", split_reader: SplitReader
) -> dict[RunDirectory, ScoredSplit]:
    """Return the finished runs of `manifest` that have no scores on the present content of `manifest.split`.

    Raises if that split is needed and cannot be scored. Stored scores stay valid if the dataset is gone.
    """
    if (split_name := manifest.split) is None:
        return {}
    unscored_runs = {}
    for run in (RunDirectory(store / run_id) for run_id in manifest.run_ids):
        try:
            settings, rescored = run.read_settings(), read_rescored(store, run.id, split_name)
        except (SkyablateError, OSError):
            continue  # the table lists the run as missing or unreadable
        if not run.is_finished:
            continue
        try:
            scored = split_reader.read_scored_split(settings, split_name)
        except (SkyablateError, OSError) as error:
            if rescored:
                continue
            raise SkyablateError(f"cannot score {manifest.study.name} on {split_name}: {format_error(error)}") from None
        if rescored is None or _select_inputs(rescored.result, is_scored=True) != scored.digests:
            unscored_runs[run] = scored
    return unscored_runs


def rescore_run(
    run: RunDirectory, scored: ScoredSplit, split_reader: SplitReader, options: LoadOptions, reporter: Reporter
) -> Rescored:
    """Score the weights of `run` on `scored`, at the confidence threshold that it has on val, and store the scores."""
    store, split = run.path.parent, scored.split
    directory = run.path / SPLITS_DIRECTORY / split.name
    require_writable(directory)
    # The scores are removed first and written last, so that they never describe other data or detections.
    (directory / SCORES_FILE).unlink(missing_ok=True)
    confidence = None
    if split.name != "val":
        val = read_rescored(store, run.id, "val") or rescore_run(
            run, split_reader.read_scored_split(run.read_settings(), "val"), split_reader, options, reporter
        )
        confidence = val.result["confidence"] or 0.0  # None if the run has no detection on val
    result = run.read_result()
    scores, detections = call_isolated(
        run_scoring, run, split, confidence, options, reporter=reporter, preload=preload_training
    )
    train_count = {name: count for name, count in result.get("images", {}).items() if name == "train"}
    values = {
        **{key: value for key, value in scores.items() if key != "matched_classes"},
        "split": split.name,
        "images": {**train_count, split.name: len(split.records)},
        "inputs": _select_inputs(result, is_scored=False) | scored.digests,
        "shared_with_train": asdict(scored.overlap),
        "excluded_images": scored.excluded_count,
    }
    write_rescored(run, split, detections, values)
    return Rescored(result | values, directory / run.detections.name)


def write_rescored(run: RunDirectory, split: Split, detections: Sequence[Detections], values: dict[str, Any]) -> None:
    """Store `detections` on `split`, and the `values` that replace those of the present `result.json` of `run`."""
    directory = run.path / SPLITS_DIRECTORY / split.name
    (directory / SCORES_FILE).unlink(missing_ok=True)
    save_detections(directory / run.detections.name, split, detections)
    document = {"result_digest": hash_file(run.result), "values": values}
    write_text(directory / SCORES_FILE, json.dumps(document, indent=2) + "\n")


def _select_inputs(result: dict[str, Any], *, is_scored: bool) -> dict[str, str]:
    """Return the digests in `result` of the scored split, or with `is_scored=False` all others."""
    return {name: digest for name, digest in result["inputs"].items() if name.startswith("scored") == is_scored}


def describe_excluded_images(store: Path, manifest: "Manifest") -> str:
    """Return a sentence on the images of `manifest.split` that were not scored because train has them, or ""."""
    for run_id in manifest.all_run_ids:
        with suppress(SkyablateError, OSError):
            rescored = read_rescored(store, run_id, manifest.split) if manifest.split else None
            if rescored and (count := rescored.result.get("excluded_images")):
                return f"Images of {manifest.split} that are also in train, and therefore not scored: {count:,}."
    return ""
