import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from skyablate.analysis.factorial import run_f_test
from skyablate.analysis.randomized_block import DunnettDistribution, RandomizedBlockFit, compute_critical_value
from skyablate.analysis.significance import (
    NO_VARIANCE_NOTE,
    ONE_PAIR_NOTE,
    SAME_VALUES_NOTE,
    UNPOOLED_NOTE,
    VariancePool,
    analyze_power,
    get_verdict,
)

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "false_verdicts.py"))


def make_table(values):
    """Convert (rows, seeds) values to a table whose row names are indices. NaN is a missing run."""
    return {
        str(index): {seed: value for seed, value in enumerate(row) if not np.isnan(value)}
        for index, row in enumerate(np.array(values, dtype=float).tolist())
    }


def compute_differences(values):
    return VariancePool(make_table(values)).compare_to_baseline("0")[0]


def sample_noise(row_count, seed_count):
    return np.random.default_rng(0).normal(0.3, 0.01, (row_count, seed_count))


def sample_incomplete_table():
    values = sample_noise(5, 4) + np.array([0, 0.05, -0.03, 0.1])
    values[0, 3] = values[2, 0] = values[2, 1] = values[4, 2] = np.nan
    return values


def fit_least_squares(values):
    """Return the differences from row 0, their covariance, the degrees of freedom and the residual sum of squares."""
    rows, seeds = np.nonzero(~np.isnan(values))
    design = np.hstack([np.eye(len(values))[rows, 1:], np.eye(values.shape[1])[seeds]])
    solution, (rss,), rank, _ = np.linalg.lstsq(design, values[rows, seeds])
    df, effects = len(rows) - rank, slice(len(values) - 1)
    return solution[effects], np.linalg.inv(design.T @ design)[effects, effects] * rss / df, df, rss


def test_variance_pool_with_two_rows_equals_paired_t_test():
    values = sample_noise(2, 4)
    difference, expected = compute_differences(values)["1"], stats.ttest_rel(values[1], values[0])
    assert difference.p == pytest.approx(expected.pvalue)
    assert difference.interval == pytest.approx(tuple(expected.confidence_interval()))


def test_dunnett_distribution_critical_value_matches_dunnett_table():
    assert compute_critical_value(DunnettDistribution.from_balanced_design(2, 4), 0.05) == pytest.approx(3.31, abs=1e-3)


def test_variance_pool_interval_is_the_wider_of_dunnett_and_welch():
    values = sample_noise(9, 3)
    values[8] = 0.3 + 1.5 * (values[8] - 0.3)
    *_, df, rss = fit_least_squares(values)
    dunnett = compute_critical_value(DunnettDistribution.from_balanced_design(8, df), 0.05) * (rss / df * 2 / 3) ** 0.5

    def compute_welch_margin(row):
        *_, other_df, other_rss = fit_least_squares(others := np.delete(values, row, axis=0))
        other_variance = other_rss / other_df
        # Subtracting the mean of the other rows removes the seed offsets, and adds 1/8 of their variance.
        row_variance, rest_variance = np.var(values[row] - others.mean(axis=0), ddof=1), other_variance * (1 - 1 / 8)
        welch_df = min(4, (row_variance + rest_variance) ** 2 / (row_variance**2 / 2 + rest_variance**2 / other_df))
        return stats.t.isf(0.025 / 8**0.4, welch_df) * ((row_variance + rest_variance) / 3) ** 0.5

    margins = [difference.interval[1] - difference.estimate for difference in compute_differences(values).values()]
    expected = [max(dunnett, compute_welch_margin(0), compute_welch_margin(row)) for row in range(1, 9)]
    assert margins == pytest.approx(expected)
    assert max(margins) > dunnett


@pytest.mark.parametrize(("row_count", "seed_count"), [(3, 2), (9, 3)])
def test_dunnett_distribution_p_value_matches_scipy(row_count, seed_count):
    baseline, *others = sample_noise(row_count, seed_count) + np.linspace(0, 0.03, row_count)[:, None]
    expected = stats.dunnett(*others, control=baseline, rng=0)
    distribution = DunnettDistribution.from_balanced_design(row_count - 1, row_count * (seed_count - 1))
    assert [distribution.compute_p_value(t) for t in expected.statistic] == pytest.approx(expected.pvalue, abs=1e-3)


def test_variance_pool_with_missing_runs_matches_least_squares_and_multivariate_t():
    estimates, covariance, df, _ = fit_least_squares(sample_incomplete_table())
    errors, differences = np.sqrt(covariance.diagonal()), list(compute_differences(sample_incomplete_table()).values())
    assert [difference.pair_count for difference in differences] == [3, 1, 3, 2]

    tested = [0, 2, 3]
    assert [differences[index].estimate for index in tested] == pytest.approx(estimates[tested])
    correlation = (covariance / np.outer(errors, errors))[np.ix_(tested, tested)]
    _, family = VariancePool(make_table(sample_incomplete_table())).compare_to_baseline("0")
    limits = np.full(3, compute_critical_value(family.distribution, 0.05))
    coverage = stats.multivariate_t(shape=correlation, df=df).cdf(limits, lower_limit=-limits, random_state=0)
    assert coverage == pytest.approx(0.95, abs=1e-3)


def test_outlier_p_value_equals_leave_one_out_f_test():
    values = sample_incomplete_table()
    *_, df, rss = fit_least_squares(values)
    *_, other_df, other_rss = fit_least_squares(np.delete(values, 3, axis=0))
    expected = stats.f.sf((rss - other_rss) / (df - other_df) / (other_rss / other_df), df - other_df, other_df)
    fit = RandomizedBlockFit(list(make_table(values).values()))
    assert fit.compute_outlier_p_values()[3] == pytest.approx(expected)


def test_variance_pool_p_value_agrees_with_interval():
    values = sample_noise(5, 3)
    differences = [
        difference
        for shift in np.linspace(0, 0.09, 40)
        for difference in compute_differences(values + np.array([0, 1, -1, 0.5, 2])[:, None] * shift).values()
    ]
    assert {get_verdict(difference) for difference in differences} == {"better", "worse", "not distinguishable"}
    for difference in differences:
        assert (difference.p < 0.05) == (get_verdict(difference) != "not distinguishable")


def test_variance_pool_counts_duplicate_rows_once():
    values = sample_noise(3, 3)
    repeated = compute_differences([*values, values[0], values[1], [*values[2, :2], np.nan]])
    assert [repeated[row] for row in "12"] == list(compute_differences(values).values())
    assert repeated["4"] == repeated["1"]
    assert (repeated["3"].interval, repeated["3"].note) == (None, SAME_VALUES_NOTE)


def test_variance_pool_excludes_constant_rows():
    values = sample_noise(3, 3)
    _, family = VariancePool(make_table([*values, [0, 0, 0], [0.001] * 3])).compare_to_baseline("0")
    assert family.pooled_sd == VariancePool(make_table(values)).compare_to_baseline("0")[1].pooled_sd


@pytest.mark.parametrize("values", [[[0.1] * 3, [0.2] * 3], [[0.1, 0.2, 0.3], [0.2, 0.3, 0.4], [0.7, 0.8, 0.9]]])
def test_variance_pool_gives_no_verdict_with_zero_variance(values):
    differences = compute_differences(values).values()
    assert {(get_verdict(difference), difference.note) for difference in differences} == {(None, NO_VARIANCE_NOTE)}


def test_variance_pool_gives_no_verdict_with_one_seed():
    difference = compute_differences([*sample_noise(4, 3), [0.9, np.nan, np.nan]])["4"]
    assert (get_verdict(difference), difference.note) == (None, ONE_PAIR_NOTE)


def test_variance_pool_tests_diverged_row_separately():
    values = sample_noise(6, 3)
    values[1] += 0.08
    values[5, 1] = 0
    differences = compute_differences(values)
    assert get_verdict(differences["1"]) == "better"
    assert differences["5"].note == UNPOOLED_NOTE
    assert differences["5"].p == pytest.approx(min(1, 5 * stats.ttest_rel(values[5], values[0]).pvalue))
    expected = stats.ttest_rel(values[5], values[0]).confidence_interval(1 - 0.05 / 5)
    assert differences["5"].interval == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    "case", ["the same, 4 runs missing", "one row with 3 times the SD", "the baseline with 3 times the SD"]
)
@pytest.mark.slow
def test_variance_pool_controls_familywise_error_rate(case):
    # With 500 studies, 8% is two standard errors above 6%. The pooled test alone has 11% and 17% with a noisy row.
    assert BENCHMARK["measure_false_verdict_rate"](case, 500) < 0.08


@pytest.mark.slow
def test_variance_pool_finds_five_sds_despite_seed_offsets():
    assert BENCHMARK["measure_power"]("9 rows, 3 seeds that move all rows", 400) >= 0.8


@pytest.mark.slow
def test_analyze_power_matches_the_simulated_verdicts():
    analysis = analyze_power(VariancePool(make_table(sample_noise(9, 3))).compare_to_baseline("0")[1])
    power = BENCHMARK["measure_power"]("9 rows, 3 seeds", 600, analysis.detectable_difference / analysis.pooled_sd)
    assert power == pytest.approx(0.8, abs=0.04)

    difference, seed_count = analysis.required_seed_counts[0]
    rng, effect = np.random.default_rng(0), difference / analysis.pooled_sd
    verdicts = [BENCHMARK["simulate_study"](rng, [1] * 9, seed_count, 0, 0, effect)["1"] for _ in range(200)]
    assert 0.75 < verdicts.count("better") / 200 < 0.92


def test_analyze_power_of_two_rows_matches_noncentral_t():
    analysis = analyze_power(VariancePool(make_table(sample_noise(2, 3))).compare_to_baseline("0")[1])

    def compute_reference_power(difference, seed_count):
        shift = difference / (analysis.pooled_sd * (2 / seed_count) ** 0.5)
        return stats.nct.sf(stats.t.isf(0.025, seed_count - 1), seed_count - 1, shift)

    assert compute_reference_power(analysis.detectable_difference, 3) == pytest.approx(0.8, abs=0.01)
    assert len(analysis.required_seed_counts) >= 2
    for difference, seed_count in analysis.required_seed_counts:
        assert compute_reference_power(difference, seed_count - 1) < 0.81
        assert compute_reference_power(difference, seed_count) > 0.79


def test_run_f_test_holds_its_level_with_a_noisy_cell():
    rng, main_effect = np.random.default_rng(0), np.array([[1.0, 1, -1, -1]])
    fits = (
        RandomizedBlockFit(list(make_table(rng.normal(0, [[10], [1], [1], [1]], (4, 3))).values())) for _ in range(600)
    )
    # The pooled F test rejects in 10% of these studies.
    assert np.mean([run_f_test(fit, main_effect, 1).is_significant for fit in fits]) < 0.075
