"""Which rows of a study may be tested against each other, and their comparison in any metric."""

from collections.abc import Mapping, Sequence

from skyablate.analysis.significance import ComparisonFamily, VariancePool, compare_unpaired, compute_mean_difference
from skyablate.analysis.summary_types import DETERMINISTIC_METRICS, MATCHED_MISS_RATE, Difference, RowSummary
from skyablate.config.overrides import get_override_key

# Above the parameters that an attention module adds, and below those of a replaced stage or neck.
LOADED_FRACTION_TOLERANCE = 0.05
# Above the lowest score of a detector that has few detections near its confidence threshold.
CONFIDENCE_FLOOR_TOLERANCE = 0.01

DIFFERENT_DATA_NOTE = "Not tested, because the two rows were scored on different data."
DIFFERENT_FALSE_RATE_NOTE = "Not tested, because the two rows differ in scoring.common_false_rate."


def find_confounder(row: RowSummary, against: RowSummary) -> str | None:
    """Return why the accuracy of `row` may not be tested against that of `against`, or None if it may.

    A difference in precision or in having starting weights is no confounder if the rows' overrides state it.
    """
    if row.scored_digest != against.scored_digest:
        return DIFFERENT_DATA_NOTE
    for member in (against, row):
        if any(run.state == "failed" for run in member.absent):
            return f"Not tested, because a seed of “{member.name}” failed, so its other seeds are a biased sample."
        if len(member.precisions) > 1:
            return f"Not tested, because “{member.name}” mixes runs trained in {' and '.join(member.precisions)}."
    if row.is_external or against.is_external:  # nothing is known about how it was trained
        return _describe_confidence_cut(row, against) or _describe_confidence_cut(against, row)
    stated_keys = {get_override_key(override) for override in set(row.overrides) ^ set(against.overrides)}
    if len({*row.precisions, *against.precisions}) > 1 and "precision" not in stated_keys:
        return (
            f"Not tested, because it was trained in {row.precisions[0]} and “{against.name}” in "
            f"{against.precisions[0]}."
        )
    fraction, reference = row.loaded_fraction or 0, against.loaded_fraction or 0
    is_stated = "weights" in stated_keys and None in (row.loaded_fraction, against.loaded_fraction)
    if abs(fraction - reference) > LOADED_FRACTION_TOLERANCE and not is_stated:
        return (
            f"Not tested, because the starting weights filled {fraction:.0%} of its backbone and neck, and "
            f"{reference:.0%} in “{against.name}”. Train without weights to compare the architectures."
        )
    if row.has_loaded_head != against.has_loaded_head and not is_stated:
        loaded, fresh = (row, against) if row.has_loaded_head else (against, row)
        return (
            f"Not tested, because the starting weights filled the whole head of “{loaded.name}”, but not that of "
            f"“{fresh.name}”. Train without weights to compare the architectures."
        )
    return None


def _describe_confidence_cut(row: RowSummary, against: RowSummary) -> str | None:
    """Return a note if the detections of `row` end at a higher confidence than those of `against`."""
    floor, reference = _get_confidence_floor(row), _get_confidence_floor(against)
    if floor is None or reference is None or floor <= reference + CONFIDENCE_FLOOR_TOLERANCE:
        return None
    if row.external and row.external.is_top_k:
        return None
    return (
        f"Not tested, because the detections of “{row.name}” end at confidence {floor:.2g}, and those of "
        f"“{against.name}” at {reference:.2g}. Save both down to the same confidence."
    )


def _get_confidence_floor(row: RowSummary) -> float | None:
    if row.external:
        return row.external.lowest_score
    return row.settings.scoring.min_confidence if row.settings else None


class RowComparator:
    """Comparisons in any metric. A pair of rows with a confounder gets a difference, but no test."""

    def __init__(self, rows: Sequence[RowSummary]) -> None:
        self.rows: Mapping[str, RowSummary] = {row.name: row for row in rows}
        self._pools: dict[tuple[str, str], VariancePool] = {}

    def get_pool(self, metric: str, reference_row: str) -> VariancePool:
        """Return the pool of the trained rows whose `metric` may be tested against that of `reference_row`."""
        if (metric, reference_row) not in self._pools:
            table = {
                name: row.metrics[metric].by_seed
                for name, row in self.rows.items()
                if metric in row.metrics
                and not row.is_external
                and not self._find_confounder(name, reference_row, metric)
            }
            self._pools[metric, reference_row] = VariancePool(table)
        return self._pools[metric, reference_row]

    def compare_pair(self, row: str, against: str, metric: str, test_count: int) -> Difference | None:
        """Test `row` minus `against` in `metric`, with a correction for `test_count` tests."""
        if metric not in self.rows[row].metrics or metric not in self.rows[against].metrics:
            return None
        if metric in DETERMINISTIC_METRICS or self._find_confounder(row, against, metric):
            return self._compute_untested_difference(row, against, metric)
        if not self._is_paired(row, against):
            return compare_unpaired(self.rows[row].metrics[metric], self.rows[against].metrics[metric], test_count)
        return self.get_pool(metric, against).compare_pair(row, against, test_count)

    def compare_to_baseline(self, baseline: str, metric: str) -> tuple[dict[str, Difference], ComparisonFamily | None]:
        if metric not in self.rows[baseline].metrics:
            return {}, None
        tested, family = ({}, None) if metric in DETERMINISTIC_METRICS else self._test_rows(baseline, metric)
        differences = {
            name: tested.get(name) or self._compute_untested_difference(name, baseline, metric)
            for name, row in self.rows.items()
            if name != baseline and metric in row.metrics
        }
        return {name: difference for name, difference in differences.items() if difference}, family

    def _test_rows(self, baseline: str, metric: str) -> tuple[dict[str, Difference], ComparisonFamily | None]:
        """Test the paired and the unpaired rows against `baseline` as one family."""
        reference = self.rows[baseline].metrics[metric]
        unpaired = {
            name: row.metrics[metric]
            for name, row in self.rows.items()
            if name != baseline and metric in row.metrics and not self._is_paired(name, baseline)
            if not self._find_confounder(name, baseline, metric)
        }
        test_count = sum(min(sample.seed_count, reference.seed_count) > 1 for sample in unpaired.values())
        tested: dict[str, Difference] = {}
        family = None
        if not self.rows[baseline].is_external:
            pool = self.get_pool(metric, baseline)
            tested, family = pool.compare_to_baseline(baseline, test_count)
            test_count += pool.count_tests(baseline) if test_count and baseline in pool.table else 0
        return tested | {name: compare_unpaired(unpaired[name], reference, test_count) for name in unpaired}, family

    def _is_paired(self, row: str, against: str) -> bool:
        return not (self.rows[row].is_external or self.rows[against].is_external)

    def _find_confounder(self, row: str, against: str, metric: str) -> str | None:
        pair = self.rows[row], self.rows[against]
        if metric == MATCHED_MISS_RATE and pair[0].common_false_rate != pair[1].common_false_rate:
            return DIFFERENT_FALSE_RATE_NOTE
        return None if metric == "fps" else find_confounder(*pair)  # all rows are timed together

    def _compute_untested_difference(self, row: str, against: str, metric: str) -> Difference | None:
        sample, reference = self.rows[row].metrics[metric], self.rows[against].metrics[metric]
        if not self._is_paired(row, against):
            note = None if metric in DETERMINISTIC_METRICS else self._find_confounder(row, against, metric)
            return Difference(sample.mean - reference.mean, 0, note=note)
        if metric in DETERMINISTIC_METRICS:
            return Difference(sample.mean - reference.mean, len(sample.by_seed.keys() & reference.by_seed.keys()))
        return compute_mean_difference(sample.by_seed, reference.by_seed, self._find_confounder(row, against, metric))
