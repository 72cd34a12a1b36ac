"""The script that the tests' fork server runs once, before it forks any job."""

import skyablate.training.preload  # noqa: F401
from skyablate.evaluation import interleaved_timing, profiling

# No test depends on the precision of a job's timings, which by default take a quarter of a tiny run's duration.
profiling.TIME_BUDGET_SECONDS = 0
interleaved_timing.ROUND_COUNT = interleaved_timing.SINGLE_MODEL_ROUND_COUNT
