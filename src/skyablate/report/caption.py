"""The conditions of a study as a paper prints them: in words, and without the syntax of overrides."""

import re
from dataclasses import dataclass
from pathlib import Path

from skyablate.analysis.summary_types import StudySummary
from skyablate.config.overrides import get_override_key
from skyablate.report import overview
from skyablate.report.formatting import format_model_name, join_alternatives
from skyablate.studies.planner import format_protocol_deviations

DATASET_NAMES = {"visdrone": "VisDrone", "hit_uav": "HIT-UAV", "demo": "demo"}
GENERIC_FORMATS = ("yolo", "coco", "voc")  # these name a label format, so the dataset is named by its directory
STATED_KEYS = ("model", "budget", "epochs", "steps_per_epoch", "minutes", "resolution", "precision", "anchors")


@dataclass(frozen=True)
class Caption:
    text: str  # the data, split, budget and seeds
    details: str  # the other conditions, for the notes under a table


def format_caption(summary: StudySummary) -> Caption:
    conditions, join = summary.conditions, join_alternatives
    if not any(row.seed_count for row in summary.rows):
        return Caption("No run has finished.", "")
    settings = [row.settings for row in summary.rows if row.settings]
    clauses = [
        f"Results on the {_format_dataset_names(summary)} {join(conditions.split)} split "
        f"({join(f'{count:,}' for count in conditions.image_count)} images)"
    ]
    if settings:
        schedule = join(" ".join(reversed(label.split())) for label in conditions.schedule)  # such as "epochs 200"
        schedule = re.sub(r"(?<![\d.,])(1 \w+)s", r"\1", schedule)
        is_reduced = conditions.budget != ("paper",)  # that budget reduces nothing, whatever the schedule is
        clauses.append(f"trained for {schedule}" + f" ({join(conditions.budget)} budget)" * is_reduced)
        clauses.append(f"input {overview.format_input_sizes(summary)}")
    clauses.append(overview.format_seed_counts(summary))
    models = {format_model_name(config.options["model"]) for config in settings}
    base_model = f" The base model is {models.pop()}." if len(models) == 1 else ""

    shared = [_describe_override(text) for text in summary.study.overrides if get_override_key(text) not in STATED_KEYS]
    details = [
        f"Shared settings: {'; '.join(shared)}." * bool(shared),
        re.sub(r" \(anchors=\w+\)", "", overview.format_scoring_conditions(summary)),
        "" if summary.demo else format_protocol_deviations(summary.departures).replace("=", " "),
    ]
    return Caption(f"{', '.join(clauses)}.{base_model}", " ".join(filter(None, details)))


def _format_dataset_names(summary: StudySummary) -> str:
    names = []
    for settings in filter(None, (row.external.settings if row.external else row.settings for row in summary.rows)):
        option, root = settings.options["data"], Path(settings.data.get("root", ""))
        directory_name = root.parent.name if root.suffix in (".yaml", ".yml", ".json") else root.name
        names.append(directory_name if option in GENERIC_FORMATS else DATASET_NAMES.get(option, option))
    return join_alternatives(dict.fromkeys(names))


def _describe_override(override: str) -> str:
    """Return `key value`. A path is reduced to its last part, because a paper must not show an account's name."""
    key, value = re.sub(r"[._]", " ", get_override_key(override)), override.partition("=")[2].strip("'\"")
    return f"no {key}" if override.startswith("~") else f"{key} {Path(value).name if '/' in value else value}"
