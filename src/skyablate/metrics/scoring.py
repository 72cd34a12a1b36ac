"""All metrics of one set of detections, under each protocol that applies."""

from collections.abc import Sequence
from typing import Any

from skyablate.errors import SkyablateError
from skyablate.metrics.box_table import BoxTable
from skyablate.metrics.coco import compute_coco_metrics
from skyablate.metrics.error_analysis import compute_error_rates
from skyablate.metrics.visdrone import compute_visdrone_metrics
from skyablate.records import Detections, Split


def score(
    split: Split,
    detections: Sequence[Detections],
    *,
    max_detections: int = 500,
    confidence: float | None = None,
    common_false_rate: float = 0.5,
    engine: str = "fast",
) -> dict[str, dict[str, Any]]:
    """Return `{"coco": {...}, "visdrone": {...}}` as built-in types, with None for an undefined metric.

    `detections` has one entry per record of `split`. The keyword arguments affect only `coco`. The official
    `visdrone` protocol, computed only for VisDrone data, has fixed detection limits and applies them in row order.
    """
    if max_detections < 1:
        raise SkyablateError(f"max_detections must be at least 1, not {max_detections}.")
    for name, fraction in (("confidence", confidence), ("common_false_rate", common_false_rate)):
        if fraction is not None and not 0 <= fraction <= 1:
            raise SkyablateError(f"{name} must be from 0 to 1, not {fraction}.")

    ground_truth, all_detections = BoxTable.from_ground_truth(split), BoxTable.from_detections(split, detections)
    top_detections = all_detections.select_top_per_image(max_detections)
    coco_metrics = compute_coco_metrics(split, ground_truth, top_detections, engine)
    error_rates = compute_error_rates(ground_truth, top_detections, confidence, common_false_rate)
    metrics = {"coco": {**coco_metrics, **error_rates, "max_detections": max_detections}}
    if split.is_visdrone:
        metrics["visdrone"] = compute_visdrone_metrics(split, ground_truth, all_detections)
    return metrics
