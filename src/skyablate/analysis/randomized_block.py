"""The randomized block model, value = row level + seed offset + noise, and Dunnett's distribution for its contrasts.

A seed fixes the data order and the shared initial weights, so it can shift all rows at once. The model is fitted by
least squares, so a missing run costs one degree of freedom and introduces no bias.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
import scipy  # its submodules load lazily, so a study with nothing to test does not import them

from skyablate.metrics.box_table import Floats

ValuesBySeed = Mapping[int, float]

_RELATIVE_TOLERANCE = 1e-7  # an SD below this fraction of the largest value is rounding error
_Z_GRID = np.linspace(-6, 6, 49)
_Z_WEIGHTS = np.exp(-(_Z_GRID**2) / 2) / np.exp(-(_Z_GRID**2) / 2).sum()


@dataclass(frozen=True)
class VarianceSplit:
    """The residual variance as two independent mean squares: what one row adds to the fit, and that of the others.

    The fields have one entry per row. A mean square without degrees of freedom is not finite.
    """

    row_variance: Floats
    row_df: Floats
    other_variance: Floats
    other_df: Floats

    def estimate_pair_variance(self, row_count: int) -> tuple[Floats, Floats]:
        """Return the mean of a row's noise variance and that of the others, and its Satterthwaite degrees of freedom.

        This is Welch's estimate after the seed offsets are removed. As in his test, the degrees of freedom are at most
        those of two rows.
        """
        row_part = self.row_variance * row_count / (row_count - 1) / 2
        other_part = self.other_variance * (row_count - 2) / (row_count - 1) / 2
        df = compute_satterthwaite_df(row_part, self.row_df, other_part, self.other_df)
        return row_part + other_part, np.minimum(df, 2 * self.row_df)


def compute_satterthwaite_df(first: Floats, first_df: Floats, second: Floats, second_df: Floats) -> Floats:
    """Return the effective degrees of freedom of the sum of two independent variance estimates."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return (first + second) ** 2 / (first**2 / first_df + second**2 / second_df)


class RandomizedBlockFit:
    """A least-squares fit: `levels` (rows,) at the average seed, and their `covariance` in units of `variance`.

    The difference of two levels is estimable only if shared seeds connect their rows.
    """

    def __init__(self, rows: Sequence[ValuesBySeed]) -> None:
        seeds = sorted({seed for row in rows for seed in row})
        values = np.array([[row.get(seed, np.nan) for seed in seeds] for row in rows])
        self._observed = ~np.isnan(values)
        self._counts = self._observed.sum(axis=1)
        self._min_variance = (_RELATIVE_TOLERANCE * np.nanmax(np.abs(values))) ** 2

        # Subtracting the row means leaves one normal equation per seed, for any number of rows.
        means = np.nanmean(values, axis=1)
        self._centered = np.nan_to_num(values - means[:, None])
        self._weights = self._observed / self._counts[:, None]
        self._normal_matrix = np.diag(self._observed.sum(axis=0)) - self._weights.T @ self._observed
        inverse, rank = _compute_pseudoinverse(self._normal_matrix)
        offsets = inverse @ self._centered.sum(axis=0)

        self.levels: Floats = means - self._weights @ offsets
        self.covariance: Floats = np.diag(1 / self._counts) + self._weights @ inverse @ self._weights.T
        self.df = int(self._counts.sum() - len(rows) - rank)
        self._rss = float(np.nansum((values - self.levels[:, None] - offsets) ** 2))

    @property
    def variance(self) -> float | None:
        """The residual variance, or None if it is about 0, which would make any difference significant."""
        return self._rss / self.df if self.df and self._rss / self.df > self._min_variance else None

    @cached_property
    def variance_split(self) -> VarianceSplit:
        """The residual variance, split by leaving out each row in turn."""
        row_terms = self._weights[:, :, None] * self._observed[:, None, :]
        diagonals = self._observed[:, :, None] * np.eye(len(self._normal_matrix))
        inverses, ranks = _compute_pseudoinverse(self._normal_matrix + row_terms - diagonals)
        totals = self._centered.sum(axis=0) - self._centered
        squares = (self._centered**2).sum(axis=1)
        other_rss = squares.sum() - squares - np.einsum("ri,rij,rj->r", totals, inverses, totals)
        other_df = self._counts.sum() - self._counts - (len(squares) - 1) - ranks
        row_df = self.df - other_df
        with np.errstate(divide="ignore", invalid="ignore"):
            return VarianceSplit((self._rss - other_rss).clip(0) / row_df, row_df, other_rss / other_df, other_df)

    def compute_outlier_p_values(self) -> Floats:
        """Return (rows,): p of the leave-one-out F test that a row's residual variance exceeds that of the others."""
        split = self.variance_split
        with np.errstate(divide="ignore", invalid="ignore"):
            p = scipy.special.fdtrc(split.row_df, split.other_df, split.row_variance / split.other_variance)
        return np.where((split.row_df > 0) & (split.other_df > 0) & (split.other_variance > self._min_variance), p, 1)


def _compute_pseudoinverse(matrices: Floats) -> tuple[Floats, np.ndarray]:
    """Return the pseudoinverses and ranks of (..., seeds, seeds). Entries are counts, so the tolerance is absolute."""
    values, vectors = np.linalg.eigh(matrices)
    is_nonzero = values > 1e-8
    scaled = vectors * np.divide(1, values, out=np.zeros_like(values), where=is_nonzero)[..., None, :]
    return scaled @ vectors.swapaxes(-1, -2), is_nonzero.sum(axis=-1)


@dataclass(frozen=True)
class DunnettDistribution:
    """The distribution of the largest |t| among comparisons with one baseline.

    SciPy's `dunnett` supports no blocks and uses Monte Carlo integration, so a borderline verdict can change between
    calls. Here comparison i is `l_i z + sqrt(1 - l_i^2) e_i` over a shared scale, which leaves two integrals that a
    fixed grid gives to five decimals or more. This is exact for a complete design and close for one with missing runs.
    """

    loadings: tuple[tuple[float, int], ...]  # each distinct l, and its number of comparisons
    df: int

    @classmethod
    def from_balanced_design(cls, comparison_count: int, df: int) -> Self:
        return cls(((0.5**0.5, comparison_count),), df)

    @classmethod
    def from_covariance(cls, covariance: Floats, df: int) -> Self:
        """Fit the loadings by least squares to the correlations of `covariance`, shape (comparisons, comparisons)."""
        sds = np.sqrt(covariance.diagonal())
        correlation = covariance / np.outer(sds, sds) - np.eye(len(sds))
        if len(sds) == 1 or np.allclose(correlation + np.eye(len(sds)) / 2, 0.5):
            return cls.from_balanced_design(len(sds), df)
        loadings = np.full(len(sds), 0.5**0.5)
        for _ in range(50):
            solution = correlation @ loadings / (loadings @ loadings - loadings**2)
            loadings = ((loadings + solution) / 2).clip(0.01, 0.95)  # damped, because full steps oscillate
        return cls(tuple(sorted(Counter(loadings.round(4).tolist()).items())), df)

    @property
    def comparison_count(self) -> int:
        return sum(count for _, count in self.loadings)

    def compute_p_value(self, t: float) -> float:
        """Return the probability under the null hypothesis that any comparison exceeds |t|."""
        single_p = float(2 * scipy.special.stdtr(self.df, -abs(t)))
        if self.comparison_count == 1:
            return single_p
        scales, weights = _build_scale_grid(self.df)
        limits, coverage = abs(t) * scales[:, None], np.ones((len(scales), len(_Z_GRID)))
        for loading, count in self.loadings:
            cdf = scipy.special.ndtr((limits - loading * _Z_GRID) / np.sqrt(1 - loading**2))
            coverage *= (cdf + cdf[:, ::-1] - 1) ** count  # the grid is symmetric
        # Far in the tail the integration error exceeds the value, so clip to the unadjusted and Bonferroni bounds.
        return float(np.clip(1 - weights @ coverage @ _Z_WEIGHTS, single_p, min(1, self.comparison_count * single_p)))


@lru_cache(maxsize=4096)
def compute_critical_value(distribution: DunnettDistribution, alpha: float) -> float:
    count = distribution.comparison_count
    unadjusted, bonferroni = -scipy.special.stdtrit(distribution.df, np.array([1, 1 / count]) * alpha / 2)
    if count == 1:
        return float(unadjusted)
    return scipy.optimize.brentq(lambda t: distribution.compute_p_value(t) - alpha, unadjusted, 1.01 * bonferroni)


@lru_cache(maxsize=256)
def _build_scale_grid(df: int) -> tuple[Floats, Floats]:
    """Return log-spaced quadrature nodes and weights for the ratio of the estimated to the true SD."""
    low, high = np.sqrt(scipy.special.chdtri(df, [1 - 1e-9, 1e-9]) / df)
    scales = np.geomspace(low, high, 48 if df > 4 else 160)
    weights = np.exp(df * (np.log(scales) - (scales**2 - 1) / 2))
    return scales, weights / weights.sum()
