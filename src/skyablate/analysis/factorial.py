"""Main effects and two-way interactions of a study whose rows are a full factorial design."""

from collections.abc import Sequence
from itertools import combinations, product
from math import prod
from typing import Any

import numpy as np
import scipy

from skyablate.analysis.comparison import find_confounder
from skyablate.analysis.randomized_block import RandomizedBlockFit, compute_satterthwaite_df
from skyablate.analysis.significance import find_canonical_rows
from skyablate.analysis.summary_types import (
    ALPHA,
    PRIMARY_METRIC,
    Factor,
    FactorialAnalysis,
    FTest,
    Interaction,
    RowSummary,
)
from skyablate.config.overrides import get_override_key
from skyablate.metrics.box_table import Floats


def analyze_factorial(rows: Sequence[RowSummary], noisy_rows: Sequence[str] = ()) -> FactorialAnalysis | None:
    """Run the ANOVA, or return None for any other design. `noisy_rows` have unequal variance and disable F tests."""
    if any(PRIMARY_METRIC not in row.metrics for row in rows) or not (factors := _find_factors(rows)):
        return None
    names = list(factors)
    levels = [list(dict.fromkeys(column)) for column in factors.values()]
    indices = [tuple(map(list.index, levels, cell)) for cell in zip(*factors.values(), strict=True)]
    origin = next(index for index, row in zip(indices, rows, strict=True) if row.is_baseline)

    table = {row.name: row.metrics[PRIMARY_METRIC].by_seed for _, row in sorted(zip(indices, rows, strict=True))}
    canonical = find_canonical_rows(table)
    distinct = list(dict.fromkeys(canonical.values()))
    fit = RandomizedBlockFit([table[name] for name in distinct])
    to_cells = np.eye(len(distinct))[[distinct.index(canonical[name]) for name in table]]  # (cells, distinct rows)
    cell_means = (to_cells @ fit.levels).reshape(list(map(len, levels)))

    note = _get_untestable_reason(rows, fit, noisy_rows)
    axis_pairs = list(combinations(range(len(names)), 2))

    def analyze_term(*axes: int) -> tuple[Floats, FTest | None]:
        means = cell_means.mean(axis=tuple(set(range(cell_means.ndim)) - set(axes)))
        contrasts = _build_contrasts(cell_means.shape, axes) @ to_cells
        return means, None if note else run_f_test(fit, contrasts, len(names) + len(axis_pairs))

    def build_factor(axis: int) -> Factor:
        means, test = analyze_term(axis)
        effects = means - means[origin[axis]]
        return Factor(names[axis], _to_dict(levels[axis], means), _to_dict(levels[axis], effects), test)

    def build_interaction(first: int, second: int) -> Interaction:
        means, test = analyze_term(first, second)
        changes = means - means[origin[first]]
        effects, cells = changes - changes[:, [origin[second]]], list(product(levels[first], levels[second]))
        return Interaction((names[first], names[second]), _to_dict(cells, means), _to_dict(cells, effects), test)

    interactions = tuple(build_interaction(*pair) for pair in axis_pairs)
    return FactorialAnalysis(tuple(map(build_factor, range(len(names)))), interactions, note)


def _to_dict(keys: Sequence[Any], values: Floats) -> dict[Any, float]:
    return dict(zip(keys, values.ravel().tolist(), strict=True))


def _find_factors(rows: Sequence[RowSummary]) -> dict[str, list[str]]:
    """Return each factor's level per row, or {} unless the rows are a full factorial of two or more factors."""
    row_options = [
        {get_override_key(override): override.partition("=")[2] for override in row.overrides} for row in rows
    ]
    # Keys that partition the rows identically, such as an attention and its placement, are one factor.
    by_partition: dict[tuple[int, ...], dict[str, list[str]]] = {}
    for key in dict.fromkeys(key for options in row_options for key in options):
        defaults = (row.settings.options.get(key, "default") if row.settings else "default" for row in rows)
        column = [options.get(key) or default for options, default in zip(row_options, defaults, strict=True)]
        if len(set(column)) > 1:
            by_partition.setdefault(tuple(map(column.index, column)), {})[key] = column
    factors = {
        " + ".join(columns): [" + ".join(cell) for cell in zip(*columns.values(), strict=True)]
        for columns in by_partition.values()
    }
    cell_count = len(set(zip(*factors.values(), strict=True)))
    is_full = len(rows) == cell_count == prod(len(set(column)) for column in factors.values())
    return factors if len(factors) > 1 and is_full else {}


def _get_untestable_reason(
    rows: Sequence[RowSummary], fit: RandomizedBlockFit, noisy_rows: Sequence[str]
) -> str | None:
    baseline = next(row for row in rows if row.is_baseline)
    if any(len(row.runs.keys() & baseline.runs.keys()) < 2 for row in rows):
        return "Some rows have fewer than two seeds in common, so these effects are not tested."
    if confounded := [row.name for row in rows if not row.is_baseline and find_confounder(row, baseline)]:
        return f"'{confounded[0]}' cannot be tested against the baseline, so these effects are not tested."
    if fit.variance is None or any(row.metrics[PRIMARY_METRIC].sd == 0 for row in rows):
        return "Some rows do not vary with the seed, so the variance of these effects cannot be estimated."
    if noisy_rows:
        return f"'{noisy_rows[0]}' has a much higher variance than the other rows, so these effects are not tested."
    return None


def _build_contrasts(shape: tuple[int, ...], axes: tuple[int, ...]) -> Floats:
    """Return (degrees of freedom, cells): differences along `axes`, summed over the other axes."""
    contrasts: np.ndarray = np.ones((1, 1))
    for axis, size in enumerate(shape):
        contrasts = np.kron(contrasts, np.diff(np.eye(size), axis=0) if axis in axes else np.ones((1, size)))
    return contrasts


def run_f_test(fit: RandomizedBlockFit, contrasts: Floats, test_count: int) -> FTest | None:
    """Test that all `contrasts` of `fit.levels` are zero. Cells that are the same run reduce their rank."""
    basis = scipy.linalg.orth(contrasts.T).T
    if not len(basis) or fit.variance is None:
        return None
    estimates = basis @ fit.levels
    f = float(estimates @ np.linalg.solve(basis @ fit.covariance @ basis.T, estimates) / len(basis) / fit.variance)
    df = _compute_effective_df(fit, len(basis))
    p = float(max(scipy.special.fdtrc(*df, f), scipy.special.fdtrc(len(basis), fit.df, f)))
    return FTest(f, df, p, p < ALPHA / test_count)


def _compute_effective_df(fit: RandomizedBlockFit, term_df: int) -> tuple[float, float]:
    """Return the F test's degrees of freedom if the noisiest row has its own variance (Box, 1954)."""
    split, row_count = fit.variance_split, len(fit.levels)
    with np.errstate(invalid="ignore"):
        row_rss, other_rss = split.row_variance * split.row_df, split.other_variance * split.other_df
    error_dfs = compute_satterthwaite_df(row_rss, split.row_df, other_rss, split.other_df)
    if not (is_noisier := (split.row_variance > split.other_variance) & np.isfinite(error_dfs)).any():
        return term_df, fit.df
    index = np.where(is_noisier, error_dfs, np.inf).argmin()
    # The row's excess variance inflates one of the term's `term_df` orthogonal contrasts.
    variances = np.full(term_df, split.other_variance[index])
    variances[0] += (split.row_variance[index] - split.other_variance[index]) * term_df / (row_count - 1)
    return float(variances.sum() ** 2 / (variances**2).sum()), float(error_dfs[index])
