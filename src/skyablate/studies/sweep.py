"""Expands a multirun's overrides, within the limit on the number of jobs."""

import math
from collections.abc import Sequence
from fractions import Fraction

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep

from skyablate.config.composer import Composer, initialize_hydra
from skyablate.errors import SkyablateError

MAX_JOBS = 5000


def check_job_count(job_count: int) -> None:
    if job_count > MAX_JOBS:
        raise SkyablateError(
            f"the sweep expands to {job_count:,} jobs; the limit is {MAX_JOBS:,}. Reduce the override lists or `seeds`."
        )


def expand_sweep(composer: Composer, overrides: Sequence[str]) -> list[list[str]]:
    """Return one list of overrides per job. The jobs are counted first, so that a huge sweep allocates nothing."""
    with initialize_hydra() as hydra:
        parsed_overrides = OverridesParser.create(hydra.config_loader).parse_overrides(list(overrides))
        # Hydra lists the values of every override, even if another override has none.
        check_job_count(math.prod(max(_count_values(override), 1) for override in parsed_overrides))
    return composer.expand_sweep(overrides)


def _count_values(override: Override) -> int:
    if not override.is_sweep_override():
        return 1
    if not override.is_discrete_sweep():
        raise SkyablateError(f"'{override.input_line}' has no list of values. An interval needs hydra/sweeper=optuna.")
    sweep = override.value()
    if not isinstance(sweep, RangeSweep):
        return sum(1 for _ in override.sweep_string_iterator())
    try:
        start, stop, step = (Fraction(number or 0) for number in (sweep.start, sweep.stop, sweep.step))
        return math.ceil((stop - start) / step)
    except (ArithmeticError, ValueError):
        raise SkyablateError(f"'{override.input_line}': a range needs finite bounds and a step other than 0.") from None
