"""Significance tests of the differences between a study's rows, and their power.

A difference is significant if it passes two tests: one with the variance pooled over the rows, and a Welch test that
lets either of the two rows have its own variance. Its interval is the wider of the two, and its p-value the larger.
"""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import compress
from statistics import fmean

import numpy as np
import scipy

from skyablate.analysis.randomized_block import (
    DunnettDistribution,
    RandomizedBlockFit,
    ValuesBySeed,
    VarianceSplit,
    compute_critical_value,
)
from skyablate.analysis.summary_types import (
    ALPHA,
    POWER,
    Difference,
    MetricSample,
    PowerAnalysis,
    Verdict,
)
from skyablate.metrics.box_table import Floats

# The levels at which a high-variance row is tested separately, and at which it is also removed from the fit.
# Removing every such row would bias the pooled variance low, and so give the other rows false verdicts.
SEPARATE_TEST_ALPHA = 0.05
OUTLIER_ALPHA = 0.005
# The Welch test of one of m comparisons has the level ALPHA / m**WELCH_EXPONENT. Bonferroni's exponent of 1 would
# leave three seeds without power. This value is calibrated with benchmarks/false_verdicts.py.
WELCH_EXPONENT = 0.4

POWER_SAMPLE_COUNT = 4096
REFERENCE_DIFFERENCES = (0.01, 0.005)
MAX_SEED_COUNT = 10_000

ONE_PAIR_NOTE = "With only one seed in common, the difference cannot be tested."
SAME_VALUES_NOTE = "The two rows have the same values for every seed."
NO_VARIANCE_NOTE = "The difference is the same for every seed, so its variance cannot be estimated."
ONE_VALUE_NOTE = "With only one seed in a row, the difference cannot be tested."
UNPOOLED_NOTE = "Tested with the variance of these two rows only, because one differs in variance from the other rows."


@dataclass(frozen=True)
class ComparisonFamily:
    """The comparisons with the baseline that use the pooled variance."""

    distribution: DunnettDistribution
    alpha_fraction: float  # of ALPHA; below 1 if other rows were tested separately
    comparison_count: int  # including the separately tested rows
    pooled_sd: float
    max_standard_error: float
    min_seed_count: int


def get_verdict(difference: Difference | None) -> Verdict | None:
    if difference is None or difference.interval is None:
        return None
    low, high = difference.interval
    return "better" if low > 0 else "worse" if high < 0 else "not distinguishable"


def find_canonical_rows(table: Mapping[str, ValuesBySeed]) -> dict[str, str]:
    """Map each row to itself, or to another row that contains all of its values.

    Values are compared instead of run ids, because a setting that the model ignores changes only the id.
    """
    distinct: list[str] = []
    canonical = {}
    for name in sorted(table, key=lambda name: -len(table[name])):
        supersets = (row for row in distinct if len(table[name]) > 1 and table[name].items() <= table[row].items())
        canonical[name] = next(supersets, name)
        if canonical[name] == name and len(table[name]) > 1:
            distinct.append(name)
    return canonical


class VariancePool:
    """Tests of one metric that pool the variance of the homoscedastic rows, and test the other rows in pairs.

    A constant row, such as one that learned nothing, would shrink the pooled variance. A high-variance row would get
    false verdicts from it, and a diverged run would mask every other difference.
    """

    def __init__(self, table: Mapping[str, ValuesBySeed]) -> None:
        self.table = table
        self._canonical = find_canonical_rows(table)
        members = [name for name in table if self._canonical[name] == name and len(set(table[name].values())) > 1]
        self.noisy_rows: list[str] = []
        self.fit: RandomizedBlockFit | None = None
        while members:
            self.fit = RandomizedBlockFit([table[name] for name in members])
            p = self.fit.compute_outlier_p_values() * len(members) if len(members) > 2 else np.ones(len(members))
            if p.min() >= OUTLIER_ALPHA:
                self.noisy_rows += compress(members, p < SEPARATE_TEST_ALPHA)
                break
            self.noisy_rows.append(members.pop(int(p.argmin())))
        self._indices = {name: index for index, name in enumerate(members)}

    def compare_pair(self, row: str, against: str, test_count: int) -> Difference | None:
        """Test `row` minus `against`, with Bonferroni correction for `test_count` tests."""
        raw = self._get_raw_difference(row, against)
        if raw is None or raw.note:
            return raw
        if self.fit and self._is_pooled(row, against):
            (contrast,) = self._build_contrasts([row], against)
            return _add_welch_test(
                self.fit, contrast, _test_contrast(self.fit, contrast, raw, 1 / test_count), test_count
            )
        unpooled = self._run_paired_t_test(row, against, raw, 1 / test_count)
        return replace(unpooled, note=unpooled.note or UNPOOLED_NOTE)

    def count_tests(self, baseline: str) -> int:
        """Count the distinct rows that can be tested against `baseline`."""
        raws = {row: self._get_raw_difference(row, baseline) for row in self.table if row != baseline}
        return len({self._canonical[row] for row, raw in raws.items() if raw and not raw.note})

    def compare_to_baseline(
        self, baseline: str, other_test_count: int = 0
    ) -> tuple[dict[str, Difference], ComparisonFamily | None]:
        """Test every row that has a seed in common with `baseline`, with simultaneous intervals.

        The pooled comparisons use Dunnett's intervals, and every other comparison gets an equal fraction of ALPHA,
        as do the `other_test_count` tests that the caller makes against `baseline`.
        """
        raws = {row: raw for row in self.table if row != baseline and (raw := self._get_raw_difference(row, baseline))}
        testable = dict.fromkeys(self._canonical[row] for row, raw in raws.items() if not raw.note)
        pooled = [row for row in testable if self._is_pooled(row, baseline)]
        differences, family, test_count = {}, None, len(testable) + other_test_count
        if pooled and (fit := self.fit) and fit.variance:
            contrasts = self._build_contrasts(pooled, baseline)
            covariance, fraction = contrasts @ fit.covariance @ contrasts.T, len(pooled) / test_count
            distribution = DunnettDistribution.from_covariance(covariance, fit.df)
            standard_error = float(np.sqrt(fit.variance * covariance.diagonal().max()))
            seed_count = min(len(self.table[row]) for row in (baseline, *pooled))
            family = ComparisonFamily(distribution, fraction, test_count, fit.variance**0.5, standard_error, seed_count)
            for row, raw in raws.items():
                if not raw.note and self._is_pooled(row):
                    (contrast,) = self._build_contrasts([row], baseline)
                    pooled_result = _test_contrast(fit, contrast, raw, fraction, distribution)
                    differences[row] = _add_welch_test(fit, contrast, pooled_result, test_count)
        return {
            row: differences.get(row) or self.compare_pair(row, baseline, test_count) or raw
            for row, raw in raws.items()
        }, family

    def _get_raw_difference(self, row: str, against: str) -> Difference | None:
        """Return the untested mean difference, with a note if it cannot be tested."""
        raw = compute_mean_difference(self.table[row], self.table[against])
        if raw and raw.pair_count == 1:
            return replace(raw, note=ONE_PAIR_NOTE)
        if raw and self._canonical[row] == self._canonical[against]:
            return replace(raw, note=SAME_VALUES_NOTE)
        return raw

    def _run_paired_t_test(self, row: str, against: str, raw: Difference, alpha_fraction: float) -> Difference:
        fit = RandomizedBlockFit([self.table[row], self.table[against]])
        return _test_contrast(fit, np.array([1, -1]), raw, alpha_fraction)

    def _is_pooled(self, *rows: str) -> bool:
        return all(name in self._indices and name not in self.noisy_rows for name in map(self._canonical.get, rows))

    def _build_contrasts(self, rows: list[str], against: str) -> np.ndarray:
        contrasts = np.zeros((len(rows), len(self._indices)))
        contrasts[range(len(rows)), [self._indices[self._canonical[row]] for row in rows]] = 1
        contrasts[:, self._indices[self._canonical[against]]] = -1
        return contrasts


def compute_mean_difference(row: ValuesBySeed, against: ValuesBySeed, note: str | None = None) -> Difference | None:
    differences = [row[seed] - against[seed] for seed in row if seed in against]
    return Difference(fmean(differences), len(differences), note=note) if differences else None


def compare_unpaired(row: MetricSample, against: MetricSample, test_count: int) -> Difference:
    """Test `row` minus `against` with Welch's t test, with Bonferroni correction for `test_count` tests.

    With unequal seed counts, the degrees of freedom are those of the smaller sample (Hsu, 1938). Welch's estimate would
    exceed the level if the row with fewer seeds has the larger variance.
    """
    estimate, counts = row.mean - against.mean, np.array([row.seed_count, against.seed_count])
    if row.sd is None or against.sd is None:
        return Difference(estimate, 0, note=ONE_VALUE_NOTE)
    parts = np.array([row.sd, against.sd]) ** 2 / counts
    if not (standard_error := float(np.sqrt(parts.sum()))):
        return Difference(estimate, 0, note=NO_VARIANCE_NOTE)
    df = (counts.min() - 1) * (parts.sum() ** 2 / (parts**2).sum() if counts[0] == counts[1] else 1)
    margin = float(-scipy.special.stdtrit(df, ALPHA / test_count / 2)) * standard_error
    p = min(1.0, float(2 * scipy.special.stdtr(df, -abs(estimate) / standard_error)) * test_count)
    return Difference(estimate, 0, (estimate - margin, estimate + margin), p)


def _test_contrast(
    fit: RandomizedBlockFit,
    contrast: np.ndarray,
    raw: Difference,
    alpha_fraction: float,
    distribution: DunnettDistribution | None = None,
) -> Difference:
    """Test `contrast` at level `ALPHA * alpha_fraction` against `distribution`, by default Student's t."""
    if fit.variance is None:
        return replace(raw, note=NO_VARIANCE_NOTE)
    distribution = distribution or DunnettDistribution.from_balanced_design(1, fit.df)
    estimate = float(contrast @ fit.levels)
    standard_error = float(np.sqrt(fit.variance * contrast @ fit.covariance @ contrast))
    margin = compute_critical_value(distribution, ALPHA * alpha_fraction) * standard_error
    p = min(1.0, distribution.compute_p_value(estimate / standard_error) / alpha_fraction)
    return Difference(estimate, raw.pair_count, (estimate - margin, estimate + margin), p)


def _add_welch_test(fit: RandomizedBlockFit, contrast: Floats, pooled: Difference, test_count: int) -> Difference:
    """Widen the interval and raise the p-value of `pooled` to those of the Welch test, where these are larger."""
    if pooled.interval is None or pooled.p is None or len(contrast) == 2:  # with two rows, the paired t test is exact
        return pooled
    variance, df = (values[contrast != 0] for values in fit.variance_split.estimate_pair_variance(len(contrast)))
    standard_error, correction = np.sqrt(variance * (contrast @ fit.covariance @ contrast)), test_count**WELCH_EXPONENT
    # `fmax` skips the NaN of a row that adds no degree of freedom to the fit, or all of them.
    margins = -scipy.special.stdtrit(df, ALPHA / correction / 2) * standard_error
    margin = float(np.fmax.reduce(margins, initial=pooled.interval[1] - pooled.estimate))
    p_values = 2 * scipy.special.stdtr(df, -abs(pooled.estimate) / standard_error) * correction
    p = min(1.0, float(np.fmax.reduce(p_values, initial=pooled.p)))
    return replace(pooled, interval=(pooled.estimate - margin, pooled.estimate + margin), p=p)


def analyze_power(family: ComparisonFamily) -> PowerAnalysis:
    """Compute the minimum detectable difference, and the seeds per row that smaller differences require.

    The pooled SD is treated as the true SD, so the results are approximate when there are few degrees of freedom.
    """
    margins = _sample_margins(family, family.distribution, family.min_seed_count)
    noncentrality = scipy.optimize.brentq(lambda x: _compute_power(x, margins) - POWER, 0, margins.max() + 2)
    detectable = noncentrality * family.max_standard_error
    targets = {detectable / 2, detectable / 4, *(target for target in REFERENCE_DIFFERENCES if target < detectable)}
    seed_counts = ((target, _find_required_seed_count(family, target)) for target in sorted(targets, reverse=True))
    feasible = tuple((target, seed_count) for target, seed_count in seed_counts if seed_count < MAX_SEED_COUNT)
    return PowerAnalysis(family.pooled_sd, family.distribution.df, family.comparison_count, detectable, feasible)


def _find_required_seed_count(family: ComparisonFamily, difference: float) -> int:
    """Return the seeds per row with which a complete design of the same rows detects `difference` with POWER."""
    comparison_count = family.distribution.comparison_count

    def is_sufficient(seed_count: int) -> bool:
        distribution = DunnettDistribution.from_balanced_design(comparison_count, comparison_count * (seed_count - 1))
        noncentrality = difference / (family.pooled_sd * (2 / seed_count) ** 0.5)
        return _compute_power(noncentrality, _sample_margins(family, distribution, seed_count)) >= POWER

    return bisect_left(range(MAX_SEED_COUNT), True, lo=family.min_seed_count, key=is_sufficient)


def _compute_power(noncentrality: float, margins: Floats) -> float:
    """Return the probability that an estimate exceeds its margin. Normal noise makes the two independent."""
    return float(scipy.special.ndtr(noncentrality - margins).mean())


def _sample_margins(family: ComparisonFamily, distribution: DunnettDistribution, seed_count: int) -> Floats:
    """Return (POWER_SAMPLE_COUNT,): seeded draws of an interval's half-width, in true standard errors."""
    rng, df = np.random.default_rng(0), distribution.df
    row_count, row_df = distribution.comparison_count + 1, seed_count - 1
    critical = compute_critical_value(distribution, ALPHA * family.alpha_fraction)

    def sample_chi_square(count: int) -> Floats:
        return rng.gamma(count / 2, 2, POWER_SAMPLE_COUNT)  # unlike `chisquare`, it accepts 0 degrees of freedom

    if row_count == 2 or df < 2 * row_df:
        return critical * np.sqrt(sample_chi_square(df) / df)
    # The standardized residuals of the two rows are correlated. Bartlett's decomposition gives their sums of squares.
    first, along, across = sample_chi_square(row_df), rng.normal(size=POWER_SAMPLE_COUNT), sample_chi_square(row_df - 1)
    correlation = 1 / (row_count - 1)
    second = (correlation * np.sqrt(first) + np.sqrt(1 - correlation**2) * along) ** 2 + (1 - correlation**2) * across
    total = first + along**2 + across + sample_chi_square(df - 2 * row_df)
    squares, row_dfs = np.array([first, second]), np.full((2, 1), row_df)
    split = VarianceSplit(squares / row_df, row_dfs, (total - squares) / (df - row_df), df - row_dfs)
    variance, welch_df = split.estimate_pair_variance(row_count)
    df_grid = np.linspace(row_df, 2 * row_df, 32)  # interpolation is much faster than a quantile per draw
    quantiles = -scipy.special.stdtrit(df_grid, ALPHA / family.comparison_count**WELCH_EXPONENT / 2)
    welch_margins = np.interp(welch_df, df_grid, quantiles) * np.sqrt(variance)
    return np.maximum(critical * np.sqrt(total / df), welch_margins.max(axis=0))
