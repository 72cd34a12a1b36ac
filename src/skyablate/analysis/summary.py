"""Summarize a study from the result, config and curve files of its runs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, replace
from pathlib import Path

from skyablate.analysis.claims import count_claim_tests, evaluate_claims
from skyablate.analysis.comparison import CONFIDENCE_FLOOR_TOLERANCE, RowComparator
from skyablate.analysis.factorial import analyze_factorial
from skyablate.analysis.row_reader import ParsedResult, deduplicate, read_row
from skyablate.analysis.significance import VariancePool, analyze_power, get_verdict
from skyablate.analysis.summary_types import (
    COMPARED_METRICS,
    PRIMARY_METRIC,
    ExperimentConditions,
    PowerAnalysis,
    RowSummary,
    StudySummary,
    TrainOverlap,
)
from skyablate.studies.manifest import Manifest
from skyablate.studies.study import Paper
from skyablate.studies.timing import read_timing

SINGLE_SEED_NOTE = "With one seed per row, differences cannot be tested for significance."
UNPAIRED_NOTE = (
    "An external row shares no seeds with the others, so a difference that involves one has an unpaired Welch test, "
    "with Bonferroni correction for the number of rows."
)


def summarise(store: Path, manifest: Manifest, split: str | None = None) -> StudySummary:
    """Read the runs of `manifest` from `store`, and compare each row with the baseline.

    With `split`, by default that of `manifest`, the scores are those that `report --split` stored for the runs'
    weights on that split.
    """
    study, split, timing = manifest.study, split or manifest.split, read_timing(store, manifest)
    loaded = [read_row(store, manifest, study_row, split, timing) for study_row in study.rows]
    results = [result for _, row_results in loaded for result in row_results]
    comparator = RowComparator([row for row, _ in loaded])
    baseline = comparator.rows[study.baseline_name]

    comparisons = {metric: comparator.compare_to_baseline(baseline.name, metric) for metric in COMPARED_METRICS}
    first_row_by_recipe = {manifest.rows[baseline.name].recipe: baseline.name}
    rows = []
    for name, row in comparator.rows.items():
        differences = {metric: by_row[name] for metric, (by_row, _) in comparisons.items() if name in by_row}
        original = first_row_by_recipe.setdefault(manifest.rows[name].recipe, name)
        compared_row = replace(
            row,
            duplicate_of=original if original != name else None,
            has_different_data=bool(row.runs and baseline.runs) and row.scored_digest != baseline.scored_digest,
            differences=differences,
            verdict=get_verdict(differences.get(PRIMARY_METRIC)),
        )
        rows.append(compared_row)

    _, family = comparisons[PRIMARY_METRIC]
    power_analysis = analyze_power(family) if family else None
    pool = comparator.get_pool(PRIMARY_METRIC, baseline.name)
    demo = any(result.demo for result in results) if results else any(r.settings and r.settings.is_demo for r in rows)
    conditions = _collect_conditions(rows, results, split)
    departures = tuple(manifest.departures)
    if study.paper and split and baseline.settings and split != baseline.settings.split:
        departures = _replace_split_departures(departures, study.paper, baseline.settings.split, conditions)
    trained_rows = [row for row in rows if not row.is_external]
    return StudySummary(
        key=manifest.key,
        study=study,
        rows=tuple(rows),
        classes=deduplicate(name for result in results for name in result.classes),
        conditions=conditions,
        demo=demo,
        departures=departures,
        comparable=study.paper is not None and not departures and not demo,
        power_analysis=power_analysis,
        factorial=None if baseline.is_external else analyze_factorial(trained_rows, pool.noisy_rows),
        claims=evaluate_claims(study, comparator, demo, departures),
        method=tuple(
            _describe_method(rows, power_analysis, count_claim_tests(study) if study.claims and not demo else 0)
        ),
        warnings=(
            *generate_external_warnings(rows),
            *_generate_row_warnings(rows, pool),
            *_generate_code_warnings(loaded),
        ),
    )


def _replace_split_departures(
    departures: Sequence[str], paper: Paper, planned_split: str, conditions: ExperimentConditions
) -> tuple[str, ...]:
    """Replace the deviations that concern `planned_split` by those of the split that was scored in its place."""
    (split,), split_prefix = conditions.split, f"split={planned_split}, not "
    paper_split = next(
        (text.removeprefix(split_prefix) for text in departures if text.startswith(split_prefix)), planned_split
    )
    updated = [
        text for text in departures if not text.startswith(split_prefix) and f" {planned_split} images" not in text
    ]
    if split != paper_split:
        updated.append(f"split={split}, not {paper_split}")
    if expected_count := (paper.images or {}).get(split):
        counts = (count for count in conditions.image_count if count != expected_count)
        updated += [f"{count:,} {split} images, not {expected_count:,}" for count in counts]
    return tuple(updated)


def _collect_conditions(
    rows: Sequence[RowSummary], results: Sequence[ParsedResult], split: str | None
) -> ExperimentConditions:
    configs = [row.settings for row in rows if row.settings]
    # An external row has data and a scorer, but no known input size, schedule or NMS.
    scored = [*configs, *(row.external.settings for row in rows if row.external and row.external.settings)]
    return ExperimentConditions(
        data=deduplicate(config.options["data"] for config in scored),
        split=(split,) if split else deduplicate(config.split for config in scored),
        image_count=deduplicate(result.image_count for result in results if result.image_count is not None),
        resolution=deduplicate(config.resolution for config in configs),
        input_size=deduplicate(config.input_size for config in configs),
        schedule=deduplicate(config.duration_label for config in configs),
        budget=deduplicate(config.options["budget"] for config in configs),
        protocol=deduplicate(result.protocol for result in results),
        min_confidence=deduplicate(config.scoring.min_confidence for config in configs),
        nms_iou=deduplicate(config.scoring.nms_iou if config.scoring.nms else None for config in configs),
        box_voting=deduplicate(config.scoring.voting_iou is not None for config in configs),
        max_detections=deduplicate(config.scoring.max_detections for config in scored),
        confidence=deduplicate(config.scoring.confidence for config in scored),
        common_false_rate=deduplicate(config.scoring.common_false_rate for config in scored),
        devices=deduplicate(device for row in rows for device in row.devices),
        precision=deduplicate(precision for row in rows for precision in row.precisions),
        threshold_split="val" if split not in (None, "val") else None,
        overlap=TrainOverlap(*map(max, zip(*(astuple(result.overlap) for result in results), strict=True))),
    )


def _describe_method(rows: Sequence[RowSummary], power: PowerAnalysis | None, claim_test_count: int) -> Iterator[str]:
    if not any(row.verdict for row in rows):
        if len(rows) > 1 and max(row.seed_count for row in rows) == 1:
            yield SINGLE_SEED_NOTE
        return
    tested = [row.differences[PRIMARY_METRIC] for row in rows if row.verdict]
    if power is None:
        if any(difference.pair_count for difference in tested):
            yield "Each difference is a t test paired by seed, with Bonferroni correction for the number of rows."
    elif power.comparison_count == 1:
        yield "The difference is paired by seed, and has a 95% t interval."
    else:
        yield (
            f"Differences are paired by seed, with the variance pooled over the rows "
            f"({power.degrees_of_freedom} degrees of freedom). Their 95% intervals are simultaneous over all "
            f"{power.comparison_count} comparisons with the baseline (Dunnett), and are widened where a Welch test, "
            "which lets either row have its own variance, requires it."
        )
    if not all(difference.pair_count for difference in tested):
        yield UNPAIRED_NOTE
    yield "Verdicts are based on mAP50 only."
    if claim_test_count > 1:
        yield f"The claims' intervals are corrected for {claim_test_count} tests."


def generate_external_warnings(rows: Sequence[RowSummary]) -> Iterator[str]:
    """Yield a warning for each external row whose detections end at another confidence than the study's."""
    floors = [row.settings.scoring.min_confidence for row in rows if row.settings]
    for row in rows:
        if not row.runs or not row.external or not row.external.settings:
            continue
        lowest, floor = row.external.lowest_score, min(floors, default=row.external.settings.scoring.min_confidence)
        if lowest is None:
            yield f"'{row.name}' has no detection of any class of the dataset."
        elif lowest > floor + CONFIDENCE_FLOOR_TOLERANCE and not row.external.is_top_k:
            yield (
                f"'{row.name}' has no detection below confidence {lowest:.2g}, but the study scores from {floor:g}. If "
                "its file was cut at that threshold, its mAP is understated and differences from it mislead."
            )
        elif floors and lowest < floor - CONFIDENCE_FLOOR_TOLERANCE:
            yield (
                f"'{row.name}' has detections down to confidence {lowest:.2g}, but the trained rows are cut at "
                f"{floor:g}, which favors its mAP."
            )


def _generate_row_warnings(rows: Sequence[RowSummary], pool: VariancePool) -> Iterator[str]:
    for name in pool.noisy_rows:
        yield f"'{name}' has a much higher variance between seeds than the other rows, so it is tested separately."
    yield from (f"'{row.name}' is the same run as '{row.duplicate_of}'." for row in rows if row.duplicate_of)
    if names := _join_quoted(row.name for row in rows if row.runs and not row.settings and not row.is_external):
        yield f"These rows' settings cannot be read, so their conditions are unknown: {names}."
    if len({row.settings.scoring for row in rows if row.settings}) > 1:
        yield "The rows differ in their scoring settings, which affects the metrics independently of the model."


def _generate_code_warnings(loaded: Sequence[tuple[RowSummary, Sequence[ParsedResult]]]) -> Iterator[str]:
    """Yield a warning for each code source that has several versions among the runs."""
    row_names: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))  # by source, then digest
    for row, results in loaded:
        for source, digest in deduplicate(pair for result in results for pair in result.source_digests):
            row_names[source][digest].append(row.name)
    for source, by_digest in row_names.items():
        if len(by_digest) > 1:
            versions = "; ".join(f"version {digest[:7]}: {_join_quoted(names)}" for digest, names in by_digest.items())
            yield f"The code of {source} differed between these runs, which may explain a difference ({versions})."


def _join_quoted(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)
