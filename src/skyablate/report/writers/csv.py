"""Render a study as long-format CSV: one record per row and metric, at full precision, with scores as fractions."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from skyablate.analysis.diagnostics import StudyDiagnostics
from skyablate.analysis.summary_types import (
    ACCURACY_METRICS,
    DETERMINISTIC_METRICS,
    PRIMARY_METRIC,
    TIMING_METRICS,
    MetricSample,
    RowSummary,
    StudySummary,
)
from skyablate.report.formatting import DEMO_LABEL
from skyablate.report.tables.paper import build_claim_records
from skyablate.studies.study import EXTERNAL_SUFFIX

BOOTSTRAP_FIELDS = ("bootstrap_low", "bootstrap_high", "bootstrap_difference_low", "bootstrap_difference_high")
FIELDS = (
    *("study", "demo", "row", "baseline", "protocol", "measure", "class", "n", "planned", "mean", "sd", "by_seed"),
    *("difference", "pairs", "low", "high", "p", "verdict", *BOOTSTRAP_FIELDS, "paper", "comparable", "device"),
    *("note", "split", "trained_in", "anchors", "loaded_fraction", "shared_images", "shared_sequences"),
    *("external", "lowest_score"),
)
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
BYTE_ORDER_MARK = "\ufeff"


def render_csv(summary: StudySummary, diagnostics: StudyDiagnostics) -> str:
    records, overlap = [], summary.conditions.overlap
    for row in summary.rows:
        shared_fields = _get_study_fields(summary) | {
            "row": row.name.removesuffix(EXTERNAL_SUFFIX) if row.external else row.name,
            "external": row.is_external,
            "lowest_score": row.external and row.external.lowest_score,
            "baseline": row.is_baseline,
            "planned": row.planned_seed_count,
            "trained_in": "/".join(row.precisions),
            "anchors": "/".join(row.anchors),
            "loaded_fraction": row.loaded_fraction,
            "shared_images": overlap.images + overlap.excluded_images + overlap.trained_images,
            "shared_sequences": overlap.sequences,
        }
        for record in _iter_row_records(row, diagnostics):
            record["comparable"] = None if record.get("paper") is None else summary.is_comparable(record["measure"])
            records.append(record | shared_fields)
    return _render_records(FIELDS, records)


def render_claims_files(summary: StudySummary) -> dict[str, str]:
    """Return the text of `claims.csv` by file name, or {} if the study has no claims."""
    records = [_get_study_fields(summary) | record for record in build_claim_records(summary)]
    return {"claims.csv": _render_records(list(records[0]), records)} if records else {}


def _get_study_fields(summary: StudySummary) -> dict[str, Any]:
    return {
        "study": summary.key,
        "demo": DEMO_LABEL if summary.demo else "",
        "split": "/".join(summary.conditions.split),
    }


def _render_records(fields: Sequence[str], records: Iterable[dict[str, Any]]) -> str:
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, fields, lineterminator="\n")
    writer.writeheader()
    writer.writerows({field: _escape_formula(value) for field, value in record.items()} for record in records)
    # Without a byte order mark, Excel decodes UTF-8 with the system's legacy code page.
    return buffer.getvalue() if buffer.getvalue().isascii() else BYTE_ORDER_MARK + buffer.getvalue()


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate, such as `=1+1` or `+ AFF`."""
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(FORMULA_PREFIXES) else value


def _iter_row_records(row: RowSummary, diagnostics: StudyDiagnostics) -> Iterator[dict[str, Any]]:
    # A row without a result still has one record, with n = 0.
    for metric in dict.fromkeys([PRIMARY_METRIC, *row.metrics, *row.stated]):
        record = _get_sample_fields(row.metrics.get(metric)) | {"measure": metric, "paper": row.stated.get(metric)}
        record["protocol"] = "coco" if metric in ACCURACY_METRICS else ""
        if metric in TIMING_METRICS:
            record["device"] = "; ".join(row.devices)
        if difference := row.differences.get(metric):
            record |= {"difference": difference.estimate, "pairs": difference.pair_count, "p": difference.p}
            record["note"] = difference.note
            record |= dict(zip(("low", "high"), difference.interval or (), strict=False))
        if row.is_external and metric in DETERMINISTIC_METRICS:
            record["note"] = "Given in the study file, not measured."
        if metric == PRIMARY_METRIC:
            record |= {"verdict": row.verdict, **_get_bootstrap_fields(row, diagnostics)}
        yield record
    for name in dict.fromkeys([*row.ap50_by_class, *row.stated_ap50]):
        record = {"protocol": "coco", "measure": "ap50", "class": name, "paper": row.stated_ap50.get(name)}
        yield _get_sample_fields(row.ap50_by_class.get(name)) | record
    for metric, sample in row.official_metrics.items():
        # The prefix keeps a pivot on `measure` from averaging the two protocols.
        yield _get_sample_fields(sample) | {"protocol": "visdrone", "measure": f"official_{metric}"}


def _get_sample_fields(sample: MetricSample | None) -> dict[str, Any]:
    if sample is None:
        return {"n": 0}
    by_seed = " ".join(f"{seed}={value}" for seed, value in sample.by_seed.items())
    return {"n": sample.seed_count, "mean": sample.mean, "sd": sample.sd, "by_seed": by_seed}


def _get_bootstrap_fields(row: RowSummary, diagnostics: StudyDiagnostics) -> dict[str, float]:
    if row.name not in diagnostics.rows or (bootstrap := diagnostics.rows[row.name].bootstrap) is None:
        return {}
    bounds = (*bootstrap.map50.interval, *(bootstrap.difference.interval if bootstrap.difference else ()))
    return dict(zip(BOOTSTRAP_FIELDS, bounds, strict=False))
