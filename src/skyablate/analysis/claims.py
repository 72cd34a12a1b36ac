"""Evaluation of a paper's claims against a study's runs."""

import re
from collections.abc import Sequence
from typing import Literal

from skyablate.analysis.comparison import RowComparator
from skyablate.analysis.significance import get_verdict
from skyablate.analysis.summary_types import (
    DETERMINISTIC_METRICS,
    MATCHED_MISS_RATE,
    ClaimResult,
    Difference,
    MetricOutcome,
    Outcome,
)
from skyablate.studies.planner import format_protocol_deviations
from skyablate.studies.study import Claim, Study

Direction = Literal["up", "down"]

DEMO_CLAIMS_NOTE = "Claims are not evaluated on demo runs."
NO_COMMON_SEED_NOTE = "The two rows have no finished seed in common."
NOT_TIMED_NOTE = "The two rows have not been timed together."
EXTERNAL_NOTE = "The external row has no value of this metric."
GFLOPS_TOLERANCE_NOTE = "A difference of under 0.1% in GFLOPs is smaller than the operations that are not counted."
UNREACHED_NOTE = "A run has more false detections than scoring.common_false_rate at every threshold."
TRADE_OFF_NOTE = "The claim trades false detections against misses, which a threshold alone can do."

# These metrics move with the confidence threshold, which differs between runs, so MATCHED_MISS_RATE decides them:
# fewer misses at an equal false detection rate also mean fewer false detections at an equal miss rate.
# The value is whether the metric rises with MATCHED_MISS_RATE.
THRESHOLD_METRICS = {"false_detection_rate": True, "miss_rate": True, "precision": False, "recall": False}
_OPPOSITE_DIRECTIONS: dict[Direction, Direction] = {"up": "down", "down": "up"}
_OBSERVATIONS: dict[Outcome, Outcome] = {"confirmed": "observed as claimed", "contradicted": "observed opposite"}
_OUTCOME_PRECEDENCE: tuple[Outcome, ...] = ("contradicted", "undecided", "confirmed")
# The planner's protocol deviations that change neither the network nor its input size.
_TRAINING_DEVIATION = re.compile(
    r"(other )?(data|split|epochs|minutes|steps_per_epoch|batch_size|devices|optimizer|scheduler?|augment|crops|loss"
    r"|anchors|criterion|scoring|trainer|callbacks|validations|revision|starting weights)\b"
    r"|.* images, not |the paper's own data"
)


def count_claim_tests(study: Study) -> int:
    """Count the tests for which the claims' intervals are corrected.

    The minimum is the number of comparisons with the baseline, so that a row without a verdict decides no claim.
    """
    tests = {
        (frozenset((claim.row, claim.against)), metric)
        for claim in study.claims
        for metric, _ in _list_judged_metrics(claim)
        if metric not in DETERMINISTIC_METRICS
    }
    return max(len(tests), len(study.rows) - 1, 1)


def evaluate_claims(
    study: Study, comparator: RowComparator, is_demo: bool, departures: Sequence[str]
) -> tuple[ClaimResult, ...]:
    """Evaluate each claim. Where `departures` can affect a metric, its outcome is only an observation."""
    test_count = count_claim_tests(study)
    is_same_network = all(map(_TRAINING_DEVIATION.match, departures))
    results = []
    for claim in study.claims:
        metrics, outcomes, is_observation = [], [], False
        for metric, direction in _list_judged_metrics(claim):
            difference = comparator.compare_pair(claim.row, claim.against, metric, test_count)
            reason = DEMO_CLAIMS_NOTE if is_demo else _find_undecidable_reason(claim, metric, difference, comparator)
            outcome = "undecided" if reason or not difference else _decide_metric(metric, direction, difference)
            outcomes.append(outcome)
            if departures and not (metric in DETERMINISTIC_METRICS and is_same_network):
                outcome, is_observation = _OBSERVATIONS.get(outcome, outcome), True
            note = reason or (difference.note if difference else None)
            metrics.append(MetricOutcome(metric, direction, difference, outcome, note))
        outcome = min(outcomes, key=_OUTCOME_PRECEDENCE.index)
        if is_observation:
            outcome = _OBSERVATIONS.get(outcome, outcome)
        results.append(ClaimResult(claim, outcome, tuple(metrics), format_protocol_deviations(departures) or None))
    return tuple(results)


def _list_judged_metrics(claim: Claim) -> list[tuple[str, Direction]]:
    """Return the distinct metrics and directions that decide `claim`, with THRESHOLD_METRICS replaced."""
    stated: dict[Direction, Sequence[str]] = {"up": claim.up, "down": claim.down}
    judged = (
        (MATCHED_MISS_RATE, direction if THRESHOLD_METRICS[metric] else _OPPOSITE_DIRECTIONS[direction])
        if metric in THRESHOLD_METRICS
        else (metric, direction)
        for direction, metrics in stated.items()
        for metric in metrics
    )
    return list(dict.fromkeys(judged))


def _find_undecidable_reason(
    claim: Claim, metric: str, difference: Difference | None, comparator: RowComparator
) -> str | None:
    if difference is None:
        rows = (comparator.rows[name] for name in (claim.row, claim.against))
        if any(row.is_external and metric not in row.metrics for row in rows):
            return EXTERNAL_NOTE
        return NOT_TIMED_NOTE if metric == "fps" else NO_COMMON_SEED_NOTE
    sample, reference = (comparator.rows[name].metrics[metric] for name in (claim.row, claim.against))
    if metric == "gflops" and 0 < abs(difference.estimate) < 1e-3 * reference.mean:
        return GFLOPS_TOLERANCE_NOTE
    if metric == MATCHED_MISS_RATE:
        if {(metric, "up"), (metric, "down")} <= set(_list_judged_metrics(claim)):
            return TRADE_OFF_NOTE
        if 1 in (*sample.by_seed.values(), *reference.by_seed.values()):  # stored if no threshold qualifies
            return UNREACHED_NOTE
    return None


def _decide_metric(metric: str, direction: Direction, difference: Difference) -> Outcome:
    """A deterministic metric needs no interval, and a difference of 0 in it contradicts the claim."""
    if metric not in DETERMINISTIC_METRICS and get_verdict(difference) not in ("better", "worse"):
        return "undecided"
    agrees = difference.estimate > 0 if direction == "up" else difference.estimate < 0
    return "confirmed" if agrees else "contradicted"
