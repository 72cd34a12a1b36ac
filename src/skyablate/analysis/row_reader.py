"""Read the result, config and curve files of a row's runs, and aggregate them over the seeds."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from math import isfinite
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import numpy as np

from skyablate.analysis.summary_types import (
    ALL_METRICS,
    DETERMINISTIC_METRICS,
    PRIMARY_METRIC,
    TIMING_METRICS,
    AbsentRun,
    Curve,
    ExternalSource,
    MetricSample,
    RowSummary,
    TrainOverlap,
)
from skyablate.errors import SkyablateError
from skyablate.runs.run_directory import RunDirectory
from skyablate.runs.store import read_first_settings
from skyablate.studies.legacy_overlap import read_overlap
from skyablate.studies.manifest import Manifest
from skyablate.studies.rescoring import read_rescored
from skyablate.studies.study import StudyRow
from skyablate.studies.timing import StudyTiming

TRANSFERRED_PARTS = ("backbone", "neck")
UNRECORDED_ANCHORS = "fitted or not, row by row (anchors=coverage)"  # release 0.3.1 did not store which

T = TypeVar("T")


@dataclass(frozen=True)
class ParsedResult:
    """The validated values of one `result.json` that a summary needs."""

    metrics: dict[str, float]
    ap50_by_class: dict[str, float]
    official_metrics: dict[str, float]
    classes: tuple[str, ...]
    scored_digest: str
    image_count: int | None
    protocol: str
    demo: bool
    common_false_rate: float | None
    precisions: tuple[str, ...]  # of every attempt of the run
    anchors: str | None
    loaded_fraction: float | None
    has_loaded_head: bool
    overlap: TrainOverlap
    source_digests: tuple[tuple[str, str], ...]  # (name, digest) of each code source, for every attempt of the run
    external_file: str | None
    lowest_score: float | None  # of an external file
    is_top_k: bool  # whether an external file has a fixed number of detections per image


def read_row(
    store: Path, manifest: Manifest, study_row: StudyRow, split: str | None, timing: StudyTiming | None
) -> tuple[RowSummary, list[ParsedResult]]:
    """Return the row without its comparison with the baseline, and the results of its finished runs on `split`."""
    runs = {seed: RunDirectory(store / run_id) for seed, run_id in manifest.rows[study_row.name].runs.items()}
    entries = {seed: _read_run(run, seed, split) for seed, run in runs.items()}
    results = {seed: entry for seed, entry in entries.items() if isinstance(entry, ParsedResult)}
    run_ids = [runs[seed].id for seed in results]
    fps_by_round = timing.fps_by_run_id.get(run_ids[0], []) if timing and run_ids else []
    speeds = {index: {"fps": fps, "latency_ms": 1000 / fps} for index, fps in enumerate(fps_by_round)}
    fractions = [result.loaded_fraction for result in results.values() if result.loaded_fraction is not None]
    settings = read_first_settings(runs.values())
    anchors = deduplicate(result.anchors for result in results.values() if result.anchors)
    is_trained = bool(results) and not study_row.is_external
    if is_trained and not anchors and settings and settings.anchors == "coverage" and settings.assigner.get("refit"):
        anchors = (UNRECORDED_ANCHORS,)
    row = RowSummary(
        name=study_row.name,
        overrides=tuple(study_row.overrides),
        note=study_row.note,
        is_baseline=study_row.name == manifest.study.baseline_name,
        runs={seed: runs[seed] for seed in results},
        absent=tuple(entry for entry in entries.values() if isinstance(entry, AbsentRun)),
        settings=settings,
        metrics=_aggregate_seeds({seed: result.metrics for seed, result in results.items()}) | _aggregate_seeds(speeds),
        ap50_by_class=_aggregate_seeds({seed: result.ap50_by_class for seed, result in results.items()}),
        official_metrics=_aggregate_seeds({seed: result.official_metrics for seed, result in results.items()}),
        curves=_average_curves([_read_curves(runs[seed].curves) for seed in results]),
        devices=(timing.device,) if timing and speeds else (),
        scored_digest=next((result.scored_digest for result in results.values()), None),
        common_false_rate=next((result.common_false_rate for result in results.values()), None),
        precisions=deduplicate(precision for result in results.values() for precision in result.precisions),
        anchors=anchors,
        has_loaded_head=any(result.has_loaded_head for result in results.values()),
        loaded_fraction=min(fractions, default=None),
        stated={str(metric): value for metric, value in study_row.stated.items()},
        stated_ap50=dict(study_row.stated_ap50),
        derived=tuple(study_row.derived),
    )
    if study_row.is_external:
        row = _mark_as_external(row, study_row, list(results.values()))
    return row, list(results.values())


def _mark_as_external(row: RowSummary, study_row: StudyRow, results: Sequence[ParsedResult]) -> RowSummary:
    """Add the row's source and its given cost, and remove its settings, which describe no model."""
    cost = _validate_numbers((metric, getattr(study_row, metric)) for metric in DETERMINISTIC_METRICS)
    source = ExternalSource(
        files=tuple(result.external_file for result in results if result.external_file),
        lowest_score=max((result.lowest_score for result in results if result.lowest_score is not None), default=None),
        is_top_k=all(result.is_top_k for result in results),
        settings=row.settings,
    )
    metrics = row.metrics | _aggregate_seeds(dict.fromkeys(row.runs, cost))
    return replace(row, external=source, settings=None, metrics=metrics)


def _read_run(run: RunDirectory, seed: int, split: str | None) -> ParsedResult | AbsentRun:
    try:
        match run.get_state():
            case "finished" if split is None:
                return _parse_result(run.path.parent, run.read_result())
            case "finished":
                if rescored := read_rescored(run.path.parent, run.id, str(split)):
                    return _parse_result(run.path.parent, rescored.result)
                return AbsentRun(seed, run.id, "missing", f"The run has not been scored on {split}.")
            case "failed":
                return AbsentRun(seed, run.id, "failed", run.read_failure())
            case "new":
                return AbsentRun(seed, run.id, "missing")
            case state:
                return AbsentRun(seed, run.id, state)
    except (SkyablateError, OSError) as error:
        return AbsentRun(seed, run.id, "unreadable", str(error))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        return AbsentRun(seed, run.id, "unreadable", f"{run.result} has a missing or invalid value: {error}.")


def _parse_result(store: Path, stored: dict[str, Any]) -> ParsedResult:
    if stored[PRIMARY_METRIC] is None:
        raise KeyError(PRIMARY_METRIC)
    overlap = {**read_overlap(store, stored), "excluded_images": stored.get("excluded_images", 0)}
    return ParsedResult(
        metrics=_validate_numbers((name, stored.get(name)) for name in ALL_METRICS if name not in TIMING_METRICS),
        ap50_by_class=_validate_numbers(zip(stored["classes"], stored["ap50_per_class"], strict=True)),
        official_metrics=_validate_numbers(stored.get("visdrone", {}).items()),
        classes=tuple(stored["classes"]),
        scored_digest=stored["inputs"]["scored"],
        image_count=stored.get("images", {}).get(stored["split"]),
        protocol=stored["protocol"],
        demo=stored["demo"],
        common_false_rate=stored.get("common_false_rate"),
        precisions=tuple(attempt["precision"] for attempt in stored["provenance"] if "precision" in attempt),
        anchors=_describe_anchors(stored["anchors"]) if stored.get("anchors") else None,
        loaded_fraction=_get_loaded_fraction(stored),
        has_loaded_head=_has_loaded_head(stored.get("transfer")),
        overlap=TrainOverlap(**{key: int(count) for key, count in overlap.items()}),
        source_digests=tuple(pair for attempt in stored["provenance"] for pair in attempt["code"].items()),
        external_file=stored.get("external", {}).get("file"),
        lowest_score=stored.get("external", {}).get("lowest_score"),
        is_top_k=stored.get("external", {}).get("is_top_k", False),
    )


def _describe_anchors(anchors: Mapping[str, Any]) -> str:
    origin = "fitted" if anchors["fitted"] else "from the weights" if anchors.get("inherited") else "not fitted"
    return f"{origin} (anchors={anchors['policy']})"


def _get_loaded_fraction(stored: dict[str, Any]) -> float | None:
    """Return `loaded_fraction`, which for a run of release 0.3.1 is computed from the counts in `transfer`."""
    if stored.get("loaded_fraction") is not None:
        return float(stored["loaded_fraction"])
    if not (transfer := stored.get("transfer")):
        return None
    loaded, fresh = (sum(transfer[kind].get(part, 0) for part in TRANSFERRED_PARTS) for kind in ("loaded", "fresh"))
    return loaded / max(loaded + fresh, 1)


def _has_loaded_head(transfer: dict[str, Any] | None) -> bool:
    return bool(transfer and transfer["loaded"].get("head") and not transfer["fresh"].get("head"))


def _validate_numbers(items: Iterable[tuple[str, float | None]]) -> dict[str, float]:
    """Drop the None values, and raise KeyError for any other value that is not a finite number."""
    numbers = {name: value for name, value in items if value is not None}
    for name, value in numbers.items():
        if not isinstance(value, int | float) or not isfinite(value):
            raise KeyError(name)
    return numbers


def _aggregate_seeds(values_by_seed: Mapping[int, Mapping[str, float]]) -> dict[str, MetricSample]:
    samples = {}
    for name in deduplicate(name for values in values_by_seed.values() for name in values):
        by_seed = {seed: values[name] for seed, values in values_by_seed.items() if name in values}
        # Shifting by one of the values gives equal values exactly that mean, and an SD of exactly 0.
        shift = next(iter(by_seed.values()))
        shifted = [value - shift for value in by_seed.values()]
        sd = float(np.std(shifted, ddof=1)) if len(shifted) > 1 else None
        samples[name] = MetricSample(by_seed, shift + fmean(shifted), sd)
    return samples


def _average_curves(run_curves: Sequence[Mapping[str, np.ndarray]]) -> dict[str, Curve]:
    curves = {}
    for name in deduplicate(name for columns in run_curves for name in columns):
        epochs, values = np.concatenate([columns[name] for columns in run_curves if name in columns], axis=1)
        unique_epochs, indices = np.unique(epochs, return_inverse=True)
        means = np.bincount(indices, values) / np.bincount(indices)
        curves[name] = Curve(tuple(unique_epochs.astype(int).tolist()), tuple(means.tolist()))
    return curves


def _read_curves(path: Path) -> dict[str, np.ndarray]:
    """Return (2, n) epochs and values by column. A corrupt file gives {}, because the run's metrics are still valid."""
    try:
        with path.open(encoding="utf-8", newline="") as file:
            columns = {name: cells for name, *cells in zip(*csv.reader(file), strict=True)}
        epochs = np.array(columns.pop("epoch"), dtype=float)
        curves = {
            name: np.array([list(compress(epochs, cells)), list(map(float, filter(None, cells)))])
            for name, cells in columns.items()
        }
    except (OSError, KeyError, ValueError, csv.Error):
        return {}
    return {name: points for name, points in curves.items() if points.size and np.isfinite(points).all()}


def deduplicate(values: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(values))
