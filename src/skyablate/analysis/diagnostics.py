"""Per-row diagnostics from the stored detections: bootstrap, error types, confusion, PR curves and disagreements.

Like the error rates, errors, confusion and disagreements use IoU 0.5 and each run's confidence threshold.
"""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import numpy as np

from skyablate.analysis import bootstrap
from skyablate.analysis.image_comparison import ImageComparison, RunMatches, compare_images, find_disagreements
from skyablate.analysis.summary_types import PRIMARY_METRIC, RowSummary, StudySummary
from skyablate.config.schema import RasterSettings, Settings
from skyablate.data.detection_files import read_detections
from skyablate.data.label_distribution import LabelDistribution, compute_label_distribution, select_frequent_classes
from skyablate.errors import SkyablateError, format_error
from skyablate.metrics import error_analysis
from skyablate.metrics.box_table import BoxTable, Floats
from skyablate.metrics.coco import compute_class_precision
from skyablate.metrics.error_analysis import ErrorCounts, MatchPartition
from skyablate.metrics.matching import match_detections
from skyablate.records import Labels, Split
from skyablate.runs.run_directory import RunDirectory
from skyablate.runs.run_id import hash_split
from skyablate.studies.manifest import Manifest
from skyablate.studies.named_images import find_image_index
from skyablate.studies.rescoring import Rescored, read_rescored
from skyablate.studies.splits import SplitReader

MAX_ROW_COUNT = 16  # more rows are not legible in one plot
MAX_RUN_COUNT = 48
MAX_CURVE_CLASSES = 20  # more curves or panels are not legible
MAX_CONFUSION_CLASSES = 30  # a larger matrix is not legible


@dataclass(frozen=True)
class PrecisionRecallCurve:
    """All classes pooled, by ascending recall. Empty if there are no detections."""

    seed: int  # the row's first seed
    recall: tuple[float, ...]
    precision: tuple[float, ...]


@dataclass(frozen=True)
class ClassCurves:
    """Precision (101,) at IoU 0.5 and the recalls 0, 0.01, ..., 1, averaged over seeds. A curve's mean is its AP50."""

    by_class: dict[str, Floats]  # the at most MAX_CURVE_CLASSES classes with the most objects
    mean: Floats  # over all classes that have objects
    class_count: int  # of the classes that have objects


@dataclass(frozen=True)
class RowDiagnostics:
    classes: tuple[str, ...]  # of `confusion`; see `group_rare_classes`
    bootstrap: bootstrap.BootstrapResult | None  # None if the split has one image
    errors: ErrorCounts  # mean over seeds
    confusion: Floats  # mean over seeds of `compute_confusion_matrix`
    precision_recall: PrecisionRecallCurve
    class_curves: ClassCurves
    disagreements: tuple[ImageComparison, ...]  # with the baseline, by descending count


@dataclass(frozen=True)
class StudyDiagnostics:
    rows: dict[str, RowDiagnostics]  # by name, in the study's order
    absent: dict[str, str]  # the reason for every other row: no finished run, missing or changed data, a corrupt file
    # These describe the scored split of the baseline, or else of the first row in `rows`.
    labels: LabelDistribution | None = None
    named_images: tuple[ImageComparison, ...] = ()  # the study's `images`, with every row that has that split
    image_errors: tuple[str, ...] = ()  # for those of the study's `images` that are not in that split

    @property
    def reasons(self) -> tuple[str, ...]:
        """The distinct values of `absent`."""
        return tuple(dict.fromkeys(self.absent.values()))


@dataclass(frozen=True)
class _ScoredData:
    split: Split
    digest: str
    ground_truth: BoxTable
    resamples: bootstrap.Resamples


@dataclass(frozen=True)
class _RunAnalysis:
    map50: Floats  # (1 + RESAMPLE_COUNT,)
    partition: MatchPartition
    pr_curve: dict[str, list[float]]
    class_precision: Floats  # (classes, 101)
    raster: RasterSettings


# Studies share runs. The key includes the mtime of the detections, because a deleted run can be trained again.
_ANALYSIS_CACHE: dict[tuple[Path, int, str], _RunAnalysis] = {}


def truncate_summary(summary: StudySummary) -> tuple[StudySummary, str]:
    """Select the rows and seeds to plot and diagnose: the baseline and the most accurate rows, with their first seeds.

    Also return a note if anything was dropped. Metrics and verdicts still cover every run.
    """

    def get_sort_key(row: RowSummary) -> tuple[bool, float]:
        return not row.is_baseline, -row.metrics[PRIMARY_METRIC].mean if row.runs else 1

    names = {row.name for row in sorted(summary.rows, key=get_sort_key)[:MAX_ROW_COUNT]}
    max_seed_count = MAX_RUN_COUNT // len(names)
    rows = [row for row in summary.rows if row.name in names]
    notes = []
    if len(rows) < len(summary.rows):
        notes.append(
            f"Plots, the bootstrap and the error types cover the baseline and the {len(rows) - 1} rows with the "
            f"highest mAP50, out of {len(summary.rows)}."
        )
    if any(row.seed_count > max_seed_count for row in rows):
        notes.append(f"The bootstrap and the error types use each row's first {max_seed_count} seeds.")
    truncated = tuple(replace(row, runs=dict(sorted(row.runs.items())[:max_seed_count])) for row in rows)
    return replace(summary, rows=truncated), " ".join(notes)


def diagnose(store: Path, manifest: Manifest, summary: StudySummary) -> StudyDiagnostics:
    """Diagnose the rows of `summary`. A row whose detections or data are unavailable is listed in `absent`."""
    split_reader = SplitReader()
    data_cache: dict[int, _ScoredData] = {}  # by the `id` of a split, which `split_reader` keeps alive
    analyses: dict[str, tuple[_ScoredData, dict[int, _RunAnalysis]]] = {}
    absent = {}
    for row in summary.rows:
        try:
            if not row.runs:
                raise SkyablateError("No run has finished.")
            settings = row.settings or next(iter(row.runs.values())).read_settings()
            data = _load_scored_data(row, settings, manifest.split, split_reader, data_cache)
            runs = {seed: _read_scores(store, manifest, manifest.rows[row.name].runs[seed]) for seed in row.runs}
            analyses[row.name] = data, {seed: _analyze_run(run, settings, data) for seed, run in runs.items()}
        except (SkyablateError, OSError) as error:
            absent[row.name] = format_error(error)

    rows = {}
    for row in (row for row in summary.rows if row.name in analyses):
        is_compared = summary.baseline.name in analyses and not row.is_baseline and not row.has_different_data
        names = [summary.baseline.name, row.name] if is_compared else [row.name]
        is_paired = not (row.is_external or summary.baseline.is_external)
        rows[row.name] = _diagnose_row(analyses[row.name][0], {name: analyses[name][1] for name in names}, is_paired)
    if not rows:
        return StudyDiagnostics(rows, absent)
    data = analyses[summary.baseline.name if summary.baseline.name in rows else next(iter(rows))][0]
    runs_by_row = {name: runs for name, (row_data, runs) in analyses.items() if row_data.digest == data.digest}
    indices, image_errors = _find_named_images(data.split, manifest.study.images)
    named_images = compare_images(data.split, _select_runs(runs_by_row), indices)
    return StudyDiagnostics(rows, absent, compute_label_distribution(data.split), named_images, image_errors)


def _find_named_images(split: Split, names: Sequence[str]) -> tuple[list[int], tuple[str, ...]]:
    """Return the distinct indices of `names` in `split`, and an error message for each name that it lacks."""
    indices, errors = [], []
    for name in names:
        try:
            indices.append(find_image_index(split, name))
        except SkyablateError as error:
            errors.append(str(error))
    return list(dict.fromkeys(indices)), tuple(errors)


def _select_runs(runs_by_row: Mapping[str, Mapping[int, _RunAnalysis]]) -> dict[str, RunMatches]:
    """Return each row's run with the first seed that all rows have, or else with the row's own first seed."""
    common_seeds, selected = set.intersection(*map(set, runs_by_row.values())), {}
    for name, runs in runs_by_row.items():
        seed = min(common_seeds or runs)
        selected[name] = RunMatches(seed, runs[seed].partition, runs[seed].raster)
    return selected


def _load_scored_data(
    row: RowSummary, settings: Settings, rescored_split: str | None, reader: SplitReader, cache: dict[int, _ScoredData]
) -> _ScoredData:
    try:
        if rescored_split:
            split = reader.read_scored_split(settings, rescored_split).split
        else:
            split = reader.read_split(settings, settings.split)
    except (SkyablateError, OSError) as error:
        raise SkyablateError(f"The scored data cannot be read: {format_error(error)}") from None
    if (key := id(split)) not in cache:
        resamples = bootstrap.draw_resamples(split)
        cache[key] = _ScoredData(split, hash_split(split), BoxTable.from_ground_truth(split), resamples)
    if cache[key].digest != row.scored_digest:
        root = settings.data.get("root", "the data")
        raise SkyablateError(f"The {split.name} split of {root} has changed since the runs were scored.")
    return cache[key]


def _read_scores(store: Path, manifest: Manifest, run_id: str) -> Rescored:
    if manifest.split is None:
        run = RunDirectory(store / run_id)
        return Rescored(run.read_result(), run.detections)
    if rescored := read_rescored(store, run_id, manifest.split):
        return rescored
    raise SkyablateError(f"The run {run_id} has not been scored on {manifest.split}.")


def _analyze_run(run: Rescored, settings: Settings, data: _ScoredData) -> _RunAnalysis:
    key = run.detections.absolute(), run.detections.stat().st_mtime_ns, data.digest
    if key not in _ANALYSIS_CACHE:
        detections = BoxTable.from_detections(data.split, read_detections(run.detections, data.split))
        detections = detections.select_top_per_image(settings.scoring.max_detections)
        matches = match_detections(data.ground_truth, detections, [error_analysis.IOU_THRESHOLD])
        confidence = run.result.get("confidence") or 0
        _ANALYSIS_CACHE[key] = _RunAnalysis(
            map50=bootstrap.compute_weighted_map50(matches, data.resamples.group_indices, data.resamples.weights),
            partition=error_analysis.partition_detections(data.ground_truth, detections, confidence),
            pr_curve=error_analysis.compute_pr_curve(data.ground_truth, detections),
            class_precision=compute_class_precision(data.split, data.ground_truth, detections),
            raster=settings.raster,
        )
    return _ANALYSIS_CACHE[key]


def _diagnose_row(
    data: _ScoredData, runs_by_row: Mapping[str, Mapping[int, _RunAnalysis]], is_paired: bool
) -> RowDiagnostics:
    """Diagnose the last row of `runs_by_row`. The baseline precedes it if the two are comparable."""
    *baselines, runs = runs_by_row.values()
    baseline = baselines[0] if baselines else {}
    map50 = ({seed: run.map50 for seed, run in row.items()} for row in (runs, baseline))
    errors = [astuple(error_analysis.count_errors(run.partition)) for run in runs.values()]
    classes, label_groups = group_rare_classes(data.split.classes, data.ground_truth.labels)
    partitions = (run.partition.replace_labels(label_groups) for run in runs.values())
    matrices = [error_analysis.compute_confusion_matrix(partition, len(classes)) for partition in partitions]
    curve = runs[min(runs)].pr_curve
    return RowDiagnostics(
        classes=classes,
        bootstrap=bootstrap.summarize_bootstrap(data.resamples, *map50, is_paired=is_paired),
        errors=ErrorCounts(*np.mean(errors, axis=0).tolist()),
        confusion=np.mean(matrices, axis=0),
        precision_recall=PrecisionRecallCurve(min(runs), tuple(curve["recall"]), tuple(curve["precision"])),
        class_curves=_average_class_curves(data, [run.class_precision for run in runs.values()]),
        disagreements=find_disagreements(data.split, _select_runs(runs_by_row)) if baseline else (),
    )


def _average_class_curves(data: _ScoredData, precision_by_seed: Sequence[Floats]) -> ClassCurves:
    precision, labels = np.mean(precision_by_seed, axis=0), data.ground_truth.labels
    by_class = {
        data.split.classes[label]: precision[label] for label in select_frequent_classes(labels, MAX_CURVE_CLASSES)
    }
    labeled_classes = np.unique(labels)
    return ClassCurves(by_class, precision[labeled_classes].mean(axis=0), len(labeled_classes))


def group_rare_classes(classes: tuple[str, ...], labels: Labels) -> tuple[tuple[str, ...], Labels]:
    """Keep the MAX_CONFUSION_CLASSES classes that are most frequent in `labels` (n,), and merge the others into one.

    Return the names, and (classes,) each class's index among them.
    """
    if len(classes) <= MAX_CONFUSION_CLASSES + 1:
        return classes, np.arange(len(classes))
    kept = np.sort(np.argsort(-np.bincount(labels, minlength=len(classes)), kind="stable")[:MAX_CONFUSION_CLASSES])
    groups = np.full(len(classes), len(kept))
    groups[kept] = np.arange(len(kept))
    return (*(classes[label] for label in kept), f"{len(classes) - len(kept):,} others as one"), groups
