"""Estimate the false verdict rate and the power of the verdicts: `python benchmarks/false_verdicts.py [STUDIES]`."""

import sys

import numpy as np

from skyablate.analysis.significance import VariancePool, get_verdict

# Each row's SD with the baseline's first, the number of seeds, the SD of a seed's offset, and the missing run count.
CASES = {
    "2 rows, 3 seeds": ([1] * 2, 3, 0, 0),
    "4 rows, 2 seeds": ([1] * 4, 2, 0, 0),
    "9 rows, 3 seeds": ([1] * 9, 3, 0, 0),
    "9 rows, 3 seeds that move all rows": ([1] * 9, 3, 5, 0),
    "the same, 4 runs missing": ([1] * 9, 3, 5, 4),
    "one row with 3 times the SD": ([1] * 8 + [3], 3, 0, 0),
    "one row with 10 times the SD": ([1] * 8 + [10], 3, 0, 0),
    "the baseline with 3 times the SD": ([3] + [1] * 8, 3, 0, 0),
    "the baseline with 10 times the SD": ([10] + [1] * 8, 3, 0, 0),
    "3 rows, the baseline with 3 times the SD": ([3, 1, 1], 3, 0, 0),
    "20 rows, the baseline with 3 times the SD": ([3] + [1] * 19, 3, 0, 0),
}
POWER_CASES = ("9 rows, 3 seeds", "9 rows, 3 seeds that move all rows")
TRUE_DIFFERENCE = 5  # of row 1 in POWER_CASES, in SDs


def simulate_study(
    rng: np.random.Generator,
    row_sds: list[int],
    seed_count: int,
    seed_sd: float,
    missing_count: int,
    true_difference: float = 0,
) -> dict[str, str | None]:
    """Return the verdicts of a simulated study by row index. Row 1 is `true_difference` above every other row."""
    values = rng.normal(size=(len(row_sds), seed_count)) * np.array(row_sds)[:, None]
    values += rng.normal(0, seed_sd, seed_count)
    values[1] += true_difference
    values.flat[rng.choice(values.size, missing_count, replace=False)] = np.nan
    rows = [{seed: value for seed, value in enumerate(row) if not np.isnan(value)} for row in values.tolist()]
    if not rows[0]:
        return {}
    pool = VariancePool({str(index): row for index, row in enumerate(rows) if row})
    return {row: get_verdict(difference) for row, difference in pool.compare_to_baseline("0")[0].items()}


def measure_false_verdict_rate(case: str, study_count: int) -> float:
    """Return the fraction of studies without an effect that have any `better` or `worse` verdict."""
    rng = np.random.default_rng(0)
    studies = (simulate_study(rng, *CASES[case]) for _ in range(study_count))
    return sum(not {"better", "worse"}.isdisjoint(verdicts.values()) for verdicts in studies) / study_count


def measure_power(case: str, study_count: int, true_difference: float = TRUE_DIFFERENCE) -> float:
    """Return the fraction of studies in which a row that is `true_difference` SDs above the baseline is `better`."""
    rng = np.random.default_rng(0)
    studies = (simulate_study(rng, *CASES[case], true_difference) for _ in range(study_count))
    return sum(verdicts.get("1") == "better" for verdicts in studies) / study_count


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000
    print("Studies with a false verdict")
    for name in CASES:
        print(f"{name:42} {measure_false_verdict_rate(name, count):6.1%}", flush=True)
    print(f"\nStudies that find a difference of {TRUE_DIFFERENCE} SDs")
    for name in POWER_CASES:
        print(f"{name:42} {measure_power(name, count):6.1%}", flush=True)
