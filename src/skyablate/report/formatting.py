"""Text that all outputs share: metric headings and rounding, lists and counts, and the demo notice."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from skyablate.config.schema import Settings

DEMO_LABEL = "DEMO"
DEMO_CAVEAT = "These scores say nothing about the papers' models on real data."


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}"


def _format_three_digits(value: float) -> str:
    return f"{value:.1f}" if value >= 10 else f"{value:#.3g}"


@dataclass(frozen=True)
class MetricFormat:
    heading: str
    format_value: Callable[[float], str] = format_percent  # takes a non-negative value

    def format_signed(self, value: float) -> str:
        return ("-" if value < 0 else "+") + self.format_value(abs(value))

    def format_interval(self, interval: tuple[float, float]) -> str:
        return f"[{self.format_signed(interval[0])}, {self.format_signed(interval[1])}]"


METRIC_FORMATS = {
    "map50": MetricFormat("mAP50"),
    "map50_95": MetricFormat("mAP50:95"),
    "map75": MetricFormat("mAP75"),
    "map_small": MetricFormat("Small"),
    "map_medium": MetricFormat("Medium"),
    "map_large": MetricFormat("Large"),
    "precision": MetricFormat("Precision"),
    "recall": MetricFormat("Recall"),
    "f1": MetricFormat("F1"),
    "false_detection_rate": MetricFormat("False"),
    "miss_rate": MetricFormat("Miss"),
    "miss_rate_at_common_false_rate": MetricFormat("Matched Miss"),
    "confidence": MetricFormat("Confidence", lambda value: f"{value:.2f}"),
    "parameters": MetricFormat("Params", lambda value: f"{value / 1e6:.3f} M"),
    "gflops": MetricFormat("GFLOPs", _format_three_digits),
    "scored_gflops": MetricFormat("GFLOPs as scored", _format_three_digits),
    "size_mb": MetricFormat("Size (MB)", _format_three_digits),
    "fps": MetricFormat("FPS", lambda value: f"{value:.0f}" if value >= 100 else _format_three_digits(value)),
    "latency_ms": MetricFormat("Latency (ms)", _format_three_digits),
    "train_seconds": MetricFormat("Training (min)", lambda value: f"{value / 60:.1f}"),
}
LOWER_IS_BETTER = (
    *("false_detection_rate", "miss_rate", "miss_rate_at_common_false_rate"),
    *("parameters", "gflops", "scored_gflops", "size_mb", "latency_ms", "train_seconds"),
)
MAP50_FORMAT = METRIC_FORMATS["map50"]


def select_gflops_metric(input_sizes: Iterable[int | str]) -> str:
    """Return `gflops`, which assumes a square input as papers do, or `scored_gflops` if any size is "native"."""
    return "scored_gflops" if "native" in input_sizes else "gflops"


def join_alternatives(values: Iterable[object]) -> str:
    """Join `values` with slashes. They are empty if the settings of every run are unreadable."""
    return "/".join(map(str, values)) or "unknown"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_model_name(preset: str) -> str:
    """Return the name of `preset` as papers print it, such as YOLO11n for `yolo11n`."""
    return re.sub(r"^yolo(?=v?\d)", "YOLO", preset)


def format_demo_notice(settings: Settings) -> str:
    """Return the notice that labels a demo result, or "" if `settings` use neither the demo data nor its budget."""
    if not settings.is_demo:
        return ""
    budget = settings.budget
    reductions = ["generated scenes"] if settings.options["data"] == "demo" else []
    if (budget.narrow, budget.max_depth, budget.shrink) != (1, None, 1):
        reductions.append(f"shallow models at {budget.narrow:g} of their width, on a shrunken input")
    return f"{DEMO_LABEL}: {', '.join(reductions) or 'a short schedule'}. {DEMO_CAVEAT}"
