"""Log a study's table and plots as one W&B run, in the group of its training runs."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from skyablate.analysis.summary_types import PRIMARY_METRIC, StudySummary
from skyablate.config.schema import Settings, WandbSettings
from skyablate.errors import SkyablateError
from skyablate.report.document import Report
from skyablate.report.formatting import DEMO_LABEL, METRIC_FORMATS
from skyablate.report.tables.columns import select_classes
from skyablate.report.tables.paper import build_claim_records
from skyablate.training.loggers.wandb_state import find_wandb_loggers, read_logged_mode
from skyablate.utils.files import write_text
from skyablate.utils.progress import Reporter

JOB_TYPE = "summary"
TABLE_KEY, CLAIMS_KEY, PLOT_PREFIX = "table", "claims", "plots/"
MODES_BY_PRIVACY = ("disabled", "offline", "auto", "online")  # most private first


def merge_wandb_settings(run_settings: Sequence[Settings]) -> WandbSettings:
    """Return the most private mode and image count of `run_settings`, with the tags that all of them have."""
    candidates = [settings.wandb for settings in run_settings]
    merged = min(candidates, key=lambda candidate: MODES_BY_PRIVACY.index(candidate.mode))
    return merged.model_copy(
        update={
            "mode": merged.mode if all(map(find_wandb_loggers, run_settings)) else "disabled",
            "images": min(candidate.images for candidate in candidates),
            "tags": [tag for tag in merged.tags if all(tag in candidate.tags for candidate in candidates)],
        }
    )


def log_summary(
    report: Report, summary: StudySummary, directory: Path, results_digest: str, reporter: Reporter
) -> None:
    """Log the report in `directory` once per `results_digest`. It is online only if every finished run was."""
    digest_file = directory / "wandb" / "logged.txt"
    runs = [run for row in summary.rows if not row.is_external for run in row.runs.values()]
    run_settings = [row.settings for row in summary.rows if row.settings]
    if not runs or not run_settings or (digest_file.is_file() and digest_file.read_text() == results_digest):
        return
    # The seeds of one row can have been trained by commands with different loggers.
    for run in runs:
        with suppress(SkyablateError, OSError):
            run_settings.append(run.read_settings())
    settings = merge_wandb_settings(run_settings)
    logged_modes = {read_logged_mode(run.path) for run in runs}
    if "disabled" in (settings.mode, *logged_modes):
        return

    # Importing W&B takes a second.
    import wandb

    from skyablate.training.loggers.wandb_session import open_session

    plots = [plot for plot in report.plots if not plot.has_dataset_image]
    plots += [plot for plot in report.plots if plot.has_dataset_image][: settings.images]
    records_by_key = {TABLE_KEY: _build_records(summary), CLAIMS_KEY: build_claim_records(summary)}

    def log_media(run: wandb.Run) -> None:
        media: dict[str, Any] = {
            key: wandb.Table(list(records[0]), [list(row.values()) for row in records])
            for key, records in records_by_key.items()
            if records
        }
        for plot in plots:
            path = directory / plot.image_file
            media[PLOT_PREFIX + path.stem] = wandb.Image(path, caption=plot.title)
        run.log(media)
        run.summary["answer"] = report.answer

    with open_session(
        settings,
        # At the depth of a run directory, so that STORE/*/wandb/offline-run-* matches summaries too.
        directory.parent,
        reporter,
        allow_online=logged_modes == {"online"},
        name=f"{summary.study.name}, summary" + (f" ({DEMO_LABEL})" if summary.demo else ""),
        group=summary.study.name,
        job_type=JOB_TYPE,
        config={"report": report.key},
        notes=" ".join(filter(None, [report.demo_notice, report.conditions])),
        tags=["demo"] if summary.demo else [],
    ) as session:
        if session.mode == "disabled":
            return
        session.call(lambda: log_media(session.run))
    if not session.has_failed:
        write_text(digest_file, results_digest)


def _build_records(summary: StudySummary) -> list[dict[str, Any]]:
    """Return one record per table row, with numeric values that W&B can sort and plot."""
    metrics: tuple[str, ...] = (
        PRIMARY_METRIC,
        "map50_95",
        "false_detection_rate",
        "miss_rate",
        "parameters",
        "gflops",
        "fps",
    )
    chosen_columns = summary.study.columns or []
    metrics += tuple(column for column in chosen_columns if column in METRIC_FORMATS)
    records = []
    for row in summary.rows:
        difference = row.differences.get(PRIMARY_METRIC)
        low, high = difference.interval if difference and difference.interval else (None, None)
        samples = {metric: row.metrics.get(metric) for metric in metrics}
        if summary.study.per_class or "ap50_per_class" in chosen_columns:
            samples |= {f"ap50/{name}": row.ap50_by_class.get(name) for name in select_classes(summary.classes)[0]}
        records.append(
            {
                "row": row.name,
                "demo": summary.demo,
                "n": row.seed_count,
                "planned": row.planned_seed_count,
                **{name: sample.mean if sample else None for name, sample in samples.items()},
                "device": "; ".join(row.devices),
                f"{PRIMARY_METRIC}_sd": row.metrics[PRIMARY_METRIC].sd if PRIMARY_METRIC in row.metrics else None,
                "difference": difference.estimate if difference else None,
                "low": low,
                "high": high,
                "verdict": row.verdict,
                "note": difference.note if difference else None,
                "trained_in": "/".join(row.precisions),
                "anchors": "/".join(row.anchors),
                "loaded_fraction": row.loaded_fraction,
            }
        )
    return records
