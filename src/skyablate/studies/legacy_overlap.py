"""What the scored split shares with train, for the runs of release 0.3.1, which trained on it and did not record it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from skyablate.data.overlap import find_shared_sequences, remove_duplicates
from skyablate.errors import SkyablateError
from skyablate.runs.job import select_fraction
from skyablate.runs.run_directory import RunDirectory
from skyablate.runs.run_id import hash_split
from skyablate.runs.store import is_writable
from skyablate.studies.manifest import Manifest
from skyablate.studies.splits import SplitReader
from skyablate.utils.files import write_text

OVERLAP_DIRECTORY = "overlaps"  # of the store; has one file per pair of splits, named by their digests


def read_overlap(store: Path, result: dict[str, Any]) -> dict[str, int]:
    """Return the `shared_with_train` of `result`, or the counts that `record_overlaps` has stored in its place."""
    if path := _get_overlap_path(store, result):
        with suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
    return result.get("shared_with_train") or {}


def record_overlaps(store: Path, manifest: Manifest, split_reader: SplitReader) -> None:
    """Store the missing counts for the runs of `manifest` whose train and scored splits are readable and unchanged."""
    if not is_writable(store / OVERLAP_DIRECTORY):
        return
    runs_by_path = {}
    for run in (RunDirectory(store / run_id) for run_id in manifest.run_ids):
        with suppress(SkyablateError, OSError):  # unfinished or damaged
            if (path := _get_overlap_path(store, result := run.read_result())) and not read_overlap(store, result):
                runs_by_path[path] = run, result["inputs"]
    for path, (run, inputs) in runs_by_path.items():
        with suppress(SkyablateError, OSError):
            settings = run.read_settings()
            train = select_fraction(split_reader.read_split(settings, "train"), settings.data.get("fraction", 1))
            scored = split_reader.read_split(settings, settings.split)
            if (hash_split(train), hash_split(scored)) == (inputs["train"], inputs["scored"]):
                sequences = find_shared_sequences(train, scored)
                counts = {
                    "trained_images": len(scored.records) - len(remove_duplicates(scored, train).records),
                    "sequences": len(sequences),
                    "sequence_images": sum(sequences.values()),
                }
                write_text(path, json.dumps(counts) + "\n")


def _get_overlap_path(store: Path, result: dict[str, Any]) -> Path | None:
    """Return the file of the counts for `result`, or None if it needs none."""
    inputs = result.get("inputs", {})
    if result.get("shared_with_train") or result.get("split") == "train" or not {"train", "scored"} <= inputs.keys():
        return None
    return store / OVERLAP_DIRECTORY / f"{inputs['train'][:16]}-{inputs['scored'][:16]}.json"
