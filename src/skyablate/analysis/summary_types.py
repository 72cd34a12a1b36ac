"""The types that `summarise` returns. Accuracy metrics are fractions in [0, 1], and no value is NaN.

Text fields (`note`, `cause`, `warnings`) are unescaped sentences that may quote user-defined row names.
"""

from dataclasses import dataclass, field
from typing import Literal

from skyablate.config.schema import Settings
from skyablate.runs.run_directory import RunDirectory
from skyablate.studies.study import Claim, Study

ALPHA = 0.05
POWER = 0.8
PRIMARY_METRIC = "map50"
"""The only metric that gets a verdict. A verdict on every metric would multiply the false verdicts."""

MATCHED_MISS_RATE = "miss_rate_at_common_false_rate"
ACCURACY_METRICS = (
    *("map50", "map50_95", "map75", "map_small", "map_medium", "map_large"),
    *("precision", "recall", "f1", "false_detection_rate", "miss_rate", MATCHED_MISS_RATE),
)
DETERMINISTIC_METRICS = ("parameters", "gflops", "size_mb")
COMPARED_METRICS = (*ACCURACY_METRICS, *DETERMINISTIC_METRICS, "fps")
ALL_METRICS = (
    *COMPARED_METRICS,
    *("confidence", "scored_gflops", "latency_ms", "latency_p95_ms", "train_images_per_s", "train_seconds"),
)
"""Latency covers all inference stages, and `latency_ms` is its median."""
TIMING_METRICS = ("fps", "latency_ms", "latency_p95_ms")
"""A row takes these from the table's joint timing, which has no p95, and never from the results of its runs."""

Verdict = Literal["better", "worse", "not distinguishable"]
Outcome = Literal["confirmed", "contradicted", "observed as claimed", "observed opposite", "undecided"]
"""The two observations replace "confirmed" and "contradicted" where the runs depart from the paper's protocol."""
Interval = tuple[float, float]


@dataclass(frozen=True)
class MetricSample:
    """The values of one metric over the finished runs of one row."""

    by_seed: dict[int, float]  # never empty; for TIMING_METRICS, the keys are the rounds of the timing
    mean: float
    sd: float | None  # None for a single seed

    @property
    def seed_count(self) -> int:
        return len(self.by_seed)


@dataclass(frozen=True)
class Difference:
    """One row minus another. If it is paired by seed and a run is missing, it is not the difference of the means."""

    estimate: float
    pair_count: int  # seeds that both rows have finished; 0 with an external row, whose seeds are not paired
    interval: Interval | None = None  # 95%, simultaneous over its family of comparisons; None if untested
    p: float | None = None  # adjusted likewise: below ALPHA if and only if `interval` excludes 0
    note: str | None = None  # why it was not tested, or not with the pooled variance


@dataclass(frozen=True)
class AbsentRun:
    """A planned run that has no usable result."""

    seed: int
    run_id: str
    state: Literal["failed", "missing", "interrupted", "queued", "running", "unreadable"]
    cause: str | None = None  # if failed or unreadable


@dataclass(frozen=True)
class Curve:
    """One column of `curves.csv`, averaged over a row's finished runs at the epochs that have a value."""

    epochs: tuple[int, ...]
    values: tuple[float, ...]


@dataclass(frozen=True)
class TrainOverlap:
    """What the scored split had in common with train."""

    images: int = 0  # train images that were left out of training
    sequences: int = 0  # with frames in both splits
    sequence_images: int = 0  # scored images in those sequences
    excluded_images: int = 0  # omitted from a split that was scored after training, because they are in train
    trained_images: int = 0  # scored images that a run of release 0.3.1 was also trained on


@dataclass(frozen=True)
class ExternalSource:
    """The origin of a row whose detections come from another tool."""

    files: tuple[str, ...]  # the base names, one per scored seed
    lowest_score: float | None  # the highest of the files' lowest confidence scores
    is_top_k: bool  # whether every file has a fixed number of detections per image, and thus no confidence threshold
    settings: Settings | None  # only its data and scoring settings apply to the row


@dataclass(frozen=True)
class RowSummary:
    """One row of a study. Its dicts are empty if no run has finished, and an undefined metric has no key."""

    name: str
    overrides: tuple[str, ...]
    note: str | None  # from the study file
    is_baseline: bool

    runs: dict[int, RunDirectory]  # finished runs, by seed
    absent: tuple[AbsentRun, ...]
    settings: Settings | None  # of any of its runs; None if none has started, or if the row is external

    metrics: dict[str, MetricSample]  # keyed by ALL_METRICS
    ap50_by_class: dict[str, MetricSample]  # in the dataset's class order
    official_metrics: dict[str, MetricSample]  # VisDrone protocol; not comparable with `metrics`
    curves: dict[str, Curve]  # by column: box_loss, ..., lr, map50, ...
    devices: tuple[str, ...]  # the device of the joint timing, or empty if the row has not been timed
    scored_digest: str | None  # hash of the evaluation images and labels
    common_false_rate: float | None  # at which MATCHED_MISS_RATE was read
    precisions: tuple[str, ...]  # the distinct resolved precisions in which its runs were trained
    anchors: tuple[str, ...]  # the distinct anchor policies that its runs recorded, each with its effect
    loaded_fraction: float | None  # of the backbone and neck parameters; None without `weights`
    has_loaded_head: bool  # whether `weights` filled the whole head

    stated: dict[str, float]  # the paper's values, by metric
    stated_ap50: dict[str, float]  # by class
    derived: tuple[str, ...]  # the keys of `stated` that were computed from other values in the paper

    external: ExternalSource | None = None  # if set, the DETERMINISTIC_METRICS are given, not measured
    duplicate_of: str | None = None  # the baseline or an earlier row whose overrides resolve to the same runs
    has_different_data: bool = False  # whether `scored_digest` differs from the baseline's
    differences: dict[str, Difference] = field(default_factory=dict)  # from the baseline, by COMPARED_METRICS
    verdict: Verdict | None = None  # on PRIMARY_METRIC; if None, the `note` of that difference gives the reason

    @property
    def is_external(self) -> bool:
        return self.external is not None

    @property
    def seed_count(self) -> int:
        return len(self.runs)

    @property
    def planned_seed_count(self) -> int:
        return len(self.runs) + len(self.absent)


@dataclass(frozen=True)
class PowerAnalysis:
    """The smallest true difference in PRIMARY_METRIC that the study detects with probability POWER."""

    pooled_sd: float  # residual SD of one run, after the row and seed effects
    degrees_of_freedom: int
    comparison_count: int  # for which the intervals are adjusted
    detectable_difference: float
    required_seed_counts: tuple[tuple[float, int], ...]  # (smaller difference, seeds per row), by descending difference


@dataclass(frozen=True)
class FTest:
    f: float
    degrees_of_freedom: tuple[float, float]  # reduced for the row with the largest variance
    p: float  # unadjusted
    is_significant: bool  # after Bonferroni correction for the number of factors and interactions


@dataclass(frozen=True)
class Factor:
    name: str  # an override key; fully confounded keys are joined by " + "
    means: dict[str, float]  # marginal mean, by level
    effects: dict[str, float]  # by level: its mean minus that of the baseline's level
    test: FTest | None


@dataclass(frozen=True)
class Interaction:
    factors: tuple[str, str]
    means: dict[tuple[str, str], float]  # by pair of levels
    effects: dict[tuple[str, str], float]  # the joint change from the baseline, minus the sum of the single changes
    test: FTest | None


@dataclass(frozen=True)
class FactorialAnalysis:
    """ANOVA of PRIMARY_METRIC for a study whose rows are a full factorial of two or more factors."""

    factors: tuple[Factor, ...]
    interactions: tuple[Interaction, ...]  # one per pair of factors
    note: str | None  # why there are no F tests


@dataclass(frozen=True)
class MetricOutcome:
    metric: str  # as judged: MATCHED_MISS_RATE replaces a claim's error rates, precision and recall
    direction: Literal["up", "down"]  # in which the claim requires `metric` to move
    difference: Difference | None  # `claim.row` minus `claim.against`; None if they have no seed in common
    outcome: Outcome
    note: str | None  # why `outcome` is undecided, or how it was tested


@dataclass(frozen=True)
class ClaimResult:
    claim: Claim
    outcome: Outcome  # negative if any metric is, positive if all are, otherwise undecided
    metrics: tuple[MetricOutcome, ...]
    qualification: str | None  # how the runs depart from the paper's protocol

    @property
    def is_observation(self) -> bool:
        return self.outcome in ("observed as claimed", "observed opposite")


@dataclass(frozen=True)
class ExperimentConditions:
    """The settings that a caption must state. Each field lists the distinct values among the rows."""

    data: tuple[str, ...]
    split: tuple[str, ...]
    image_count: tuple[int, ...]  # of the scored split
    resolution: tuple[int | str, ...]
    input_size: tuple[int | str, ...]  # `resolution` after scaling by the budget
    schedule: tuple[str, ...]  # the training length, as text
    budget: tuple[str, ...]
    protocol: tuple[str, ...]
    min_confidence: tuple[float, ...]
    nms_iou: tuple[float | None, ...]  # None for a row without NMS
    box_voting: tuple[bool, ...]
    max_detections: tuple[int, ...]
    confidence: tuple[float | None, ...]  # threshold of the error rates; None selects each run's best F1
    common_false_rate: tuple[float, ...]
    devices: tuple[str, ...]  # of the joint timing, so at most one
    precision: tuple[str, ...]  # of training
    threshold_split: str | None  # on which the confidence thresholds were chosen, if not on `split`
    overlap: TrainOverlap  # the largest counts among the runs


@dataclass(frozen=True)
class StudySummary:
    key: str  # the manifest's key; safe as a file name
    study: Study
    rows: tuple[RowSummary, ...]  # in the study's order
    classes: tuple[str, ...]
    conditions: ExperimentConditions
    demo: bool
    departures: tuple[str, ...]  # from the paper's protocol
    comparable: bool  # whether the rows' `stated` values can be compared with the measured ones
    power_analysis: PowerAnalysis | None  # None if no row was tested with the pooled variance
    factorial: FactorialAnalysis | None  # also None while a row has no finished run
    claims: tuple[ClaimResult, ...]
    method: tuple[str, ...]  # sentences on the tests and corrections that were applied, or on why none was
    warnings: tuple[str, ...]  # mixed code or scoring settings, duplicate runs, high-variance rows

    @property
    def baseline(self) -> RowSummary:
        return next(row for row in self.rows if row.is_baseline)

    def is_comparable(self, metric: str) -> bool:
        return self.comparable and self.study.paper is not None and metric not in self.study.paper.defined_otherwise
