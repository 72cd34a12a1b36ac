"""The text above a study's main table: its title, experimental conditions, answer and highlights."""

from collections import Counter
from collections.abc import Iterator, Sequence

from skyablate.analysis.comparison import find_confounder
from skyablate.analysis.summary import SINGLE_SEED_NOTE, generate_external_warnings
from skyablate.analysis.summary_types import POWER, PRIMARY_METRIC, RowSummary, StudySummary
from skyablate.report.document import Statement, Tone
from skyablate.report.formatting import (
    DEMO_CAVEAT,
    DEMO_LABEL,
    MAP50_FORMAT,
    format_count,
    format_demo_notice,
    format_percent,
    join_alternatives,
)
from skyablate.studies.planner import format_protocol_deviations

VERDICT_TONES: dict[str | None, Tone] = {"better": "good", "worse": "bad", "not distinguishable": "quiet", None: ""}
MAX_LISTED_NAMES = 4


def get_title(summary: StudySummary) -> str:
    return summary.study.title or summary.study.name


def format_study_demo_notice(summary: StudySummary) -> str:
    if not summary.demo:
        return ""
    notices = {format_demo_notice(row.settings) for row in summary.rows if row.settings} - {""}
    return notices.pop() if len(notices) == 1 else f"{DEMO_LABEL}: generated scenes or reduced models. {DEMO_CAVEAT}"


def format_conditions(summary: StudySummary) -> str:
    """Describe the data, the protocol and the seed count, which every table caption must state."""
    conditions, join = summary.conditions, join_alternatives
    if not any(row.seed_count for row in summary.rows):
        return "No run has finished."
    overrides = f"For every row: {' '.join(summary.study.overrides)}. " if summary.study.overrides else ""
    training = f"input {format_input_sizes(summary)}, {join(conditions.schedule)}, " * bool(conditions.schedule)
    return (
        f"{overrides}Data {join(conditions.data)}, split {join(conditions.split)} "
        f"({join(conditions.image_count)} images), "
        f"{training}{format_seed_counts(summary)}. {format_scoring_conditions(summary)}"
        # The demo notice already implies protocol deviations, and their list would fill the caption.
        + (f" {format_protocol_deviations(summary.departures)}" if summary.departures and not summary.demo else "")
    )


def format_seed_counts(summary: StudySummary) -> str:
    counts = sorted({row.seed_count for row in summary.rows if row.seed_count})
    seeds = format_count(counts[0], "seed") if len(counts) == 1 else f"{counts[0]} to {counts[-1]} seeds"
    planned_count = max(row.planned_seed_count for row in summary.rows)
    return f"n = {seeds} a row" + (f", of {planned_count} planned" if planned_count > counts[-1] else "")


def format_input_sizes(summary: StudySummary) -> str:
    input_sizes = summary.conditions.input_size
    fixed_sizes = [size for size in input_sizes if size != "native"]
    sizes = [f"{join_alternatives(fixed_sizes)} px"] * bool(fixed_sizes) + ["native"] * ("native" in input_sizes)
    return " or ".join(sizes) or "unknown"


def format_scoring_conditions(summary: StudySummary) -> str:
    """Describe the precision, the anchors, what the split shares with train, and the scoring protocol."""
    conditions, join = summary.conditions, join_alternatives
    voting = " with box voting" * any(conditions.box_voting) + " in some rows" * (len(conditions.box_voting) > 1)
    thresholds = tuple(value for value in conditions.nms_iou if value is not None)
    nms = " or ".join([f"NMS at IoU {join(thresholds)}"] * bool(thresholds) + ["no NMS"] * (None in conditions.nms_iou))
    inference = f"confidence from {join(conditions.min_confidence)}, {nms}{voting}, "
    return (
        f"{''.join(f'{sentence} ' for sentence in _iter_training_conditions(summary))}"
        f"Scores are in %, under the coco protocol: {inference * bool(conditions.nms_iou)}"
        f"{join(conditions.max_detections)} detections an image."
    )


def format_budget(summary: StudySummary) -> str:
    """Describe how much the runs were trained, such as `budget=quick, steps 800, data visdrone`."""
    conditions, join = summary.conditions, join_alternatives
    return f"budget={join(conditions.budget)}, {join(conditions.schedule)}, data {join(conditions.data)}"


def find_common_anchors(summary: StudySummary) -> str | None:
    """Return the anchor policy if every finished row has recorded the same one."""
    policies = {row.anchors for row in summary.rows if row.seed_count and not row.is_external}
    return "/".join(policies.pop()) or None if len(policies) == 1 else None


def _iter_training_conditions(summary: StudySummary) -> Iterator[str]:
    conditions = summary.conditions
    if conditions.precision:
        yield f"Trained in {join_alternatives(conditions.precision)}."
    if anchors := find_common_anchors(summary):
        yield f"Anchors: {anchors}."
    if conditions.threshold_split:
        subject = "stored weights" if conditions.schedule else "detections"
        yield (
            f"The {subject} were scored on {join_alternatives(conditions.split)}, at thresholds chosen on "
            f"{conditions.threshold_split}."
        )
    if image_count := conditions.overlap.images:
        verb = "was" if image_count == 1 else "were"
        yield f"{format_count(image_count, 'image')} shared with the scored split {verb} left out of training."
    if image_count := conditions.overlap.excluded_images:
        verb = "was" if image_count == 1 else "were"
        yield f"{format_count(image_count, 'image')} shared with train {verb} left out of the scores."
    yield from _describe_leakage(summary)


def _describe_leakage(summary: StudySummary) -> Iterator[str]:
    """Yield a sentence on the scored images that were trained on, and one on the sequences shared with train."""
    overlap = summary.conditions.overlap
    split, image_count = map(join_alternatives, (summary.conditions.split, summary.conditions.image_count))
    if overlap.trained_images:
        yield (
            f"Runs of release 0.3.1 were trained on {overlap.trained_images:,} of the {image_count} {split} images, "
            "which inflates their scores. Repeat the command to train without them."
        )
    if overlap.sequences:
        yield (
            f"The {split} split shares {format_count(overlap.sequences, 'sequence')} with train "
            f"({overlap.sequence_images:,} of its {image_count} images), so the scores may overstate those on new "
            "scenes."
        )


def format_conclusion(summary: StudySummary) -> str:
    """Return the headline: the count of each verdict, and what the scored split shares with the training images."""
    return " ".join([_describe_verdicts(summary), *_describe_leakage(summary)])


def _describe_verdicts(summary: StudySummary) -> str:
    """State how many rows are better than, worse than or indistinguishable from the baseline."""
    baseline, variants = summary.baseline, [row for row in summary.rows if not row.is_baseline]
    if not any(row.seed_count for row in summary.rows):
        return "No run has finished, so there is nothing to compare."
    if PRIMARY_METRIC not in baseline.metrics:
        return f"The baseline, {baseline.name}, has no result, so nothing can be compared with it."
    if not variants:
        return f"The mAP50 of {baseline.name} is {format_percent(baseline.metrics[PRIMARY_METRIC].mean)}."
    verdict_counts = Counter(row.verdict for row in variants if row.verdict)
    if not verdict_counts:
        if all(row.seed_count < 2 for row in summary.rows):
            return SINGLE_SEED_NOTE
        return f"No row could be tested against {baseline.name}."
    untested_count = len(variants) - verdict_counts.total()
    suffix = f" {format_count(untested_count, 'row')} could not be tested." if untested_count else ""
    if not verdict_counts["better"] and not verdict_counts["worse"]:
        return f"No {'tested ' * bool(untested_count)}row can be told apart from {baseline.name} in mAP50.{suffix}"
    clauses = [f"{count} {'is' if count == 1 else 'are'} {name}" for name, count in sorted(verdict_counts.items())]
    clauses.sort(key=lambda clause: clause.endswith("distinguishable"))
    tested_rows = format_count(verdict_counts.total(), "row")
    return f"Of {tested_rows} tested against {baseline.name} in mAP50, {_join_with_and(clauses)}.{suffix}"


def iter_highlights(summary: StudySummary) -> Iterator[Statement]:
    """Yield the significant rows, the minimum detectable difference, the claim outcomes and the missing run count."""
    for verdict in ("better", "worse"):
        if rows := [row for row in summary.rows if row.verdict == verdict]:
            yield Statement(f"{verdict.capitalize()}: {_format_largest_differences(rows)}.", VERDICT_TONES[verdict])
    yield from (Statement(warning, "warning") for warning in generate_external_warnings(summary.rows))
    variants = [row for row in summary.rows if not row.is_baseline]
    confounders = {
        row.name: confounder
        for row in variants
        if row.runs and summary.baseline.runs and (confounder := find_confounder(row, summary.baseline))
    }
    for confounder in list(dict.fromkeys(confounders.values()))[:MAX_LISTED_NAMES]:
        names = [f"“{name}”" for name in confounders if confounders[name] == confounder]
        yield Statement(f"{join_truncated(names)}: {confounder}", "warning")
    scored_rows = [row for row in summary.rows if PRIMARY_METRIC in row.metrics and row.name not in confounders]
    if len(scored_rows) > 1 and not any(row.verdict == "better" for row in scored_rows):
        yield Statement(_describe_best_row(scored_rows, summary.baseline))
    if sensitivity := summary.power_analysis:
        unpooled = [
            f"“{row.name}”"
            for row in variants
            if not row.verdict or row.differences[PRIMARY_METRIC].note or row.is_external
        ]
        yield Statement(
            f"The table would detect a true difference of {format_percent(sensitivity.detectable_difference)} points "
            f"{POWER:.0%} of the time. A smaller one may well be real and go unnoticed."
            + (f" This does not hold for {join_truncated(unpooled)}, tested alone or not at all." if unpooled else "")
        )
    elif len(scored_rows) > 1 and all(row.seed_count < 2 for row in scored_rows):
        yield Statement("More seeds give intervals and verdicts: add seeds=3 to a study, or seed=0,1,2 to a sweep.")
    if summary.claims:
        yield Statement(describe_claim_outcomes(summary))
    if missing_count := sum(len(row.absent) for row in summary.rows):
        planned_runs = format_count(sum(row.planned_seed_count for row in summary.rows), "run")
        verb = "has" if missing_count == 1 else "have"
        yield Statement(f"{missing_count} of {planned_runs} {verb} no result.", "warning")


def _join_with_and(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def join_truncated(names: Sequence[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_NAMES
    return _join_with_and([*names[:MAX_LISTED_NAMES], *([f"{omitted_count} more"] if omitted_count > 0 else [])])


def _format_largest_differences(rows: Sequence[RowSummary]) -> str:
    estimates = sorted(
        ((row.name, row.differences[PRIMARY_METRIC].estimate) for row in rows), key=lambda pair: -abs(pair[1])
    )
    return join_truncated([f"{name} ({MAP50_FORMAT.format_signed(estimate)})" for name, estimate in estimates])


def _describe_best_row(rows: Sequence[RowSummary], baseline: RowSummary) -> str:
    best_row = max(rows, key=lambda row: row.metrics[PRIMARY_METRIC].mean)
    sentence = f"The highest mAP50 is {format_percent(best_row.metrics[PRIMARY_METRIC].mean)}, of “{best_row.name}”"
    if best_row.is_baseline or PRIMARY_METRIC not in baseline.metrics:
        return f"{sentence}."
    return f"{sentence}; the baseline, {baseline.name}, has {format_percent(baseline.metrics[PRIMARY_METRIC].mean)}."


def describe_claim_outcomes(summary: StudySummary) -> str:
    claims = format_count(len(summary.claims), "claim")
    if summary.demo:
        return f"The demo judges no claim; the study lists {claims}."
    outcome_counts = Counter(result.outcome for result in summary.claims)
    outcomes = _join_with_and([f"{count} {outcome}" for outcome, count in sorted(outcome_counts.items())])
    budget = f" These runs, at {format_budget(summary)}, do not follow the paper's protocol."
    return f"Of {claims}: {outcomes}.{budget if summary.departures else ''}"
