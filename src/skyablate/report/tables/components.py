"""The tick columns of an ablation table, which show the components that each row has."""

from collections.abc import Sequence

from skyablate.analysis.summary_types import RowSummary, StudySummary
from skyablate.config.groups import read_preset_choices
from skyablate.config.overrides import get_override_key
from skyablate.report.document import TICK, Cell, Column, make_column

MAX_DERIVED_COMPONENTS = 12  # a study with more compares alternatives, and is no ablation
NON_COMPONENT_GROUPS = ("model", "data", "classes", "budget", "logger", "trainer", "callbacks")
# The names that the papers use. Any other option is named by its file and its group.
OPTION_NAMES = {
    "attention": {"se": "SE", "cbam": "CBAM", "ecam": "ECAM", "seca": "S-ECA", "msau": "MSAU", "ema": "EMA"}
    | {"simam": "SimAM", "coordinate": "CA"},
    "block": {"lmfem": "LM-fem"},
    "neck": {"pan": "PAN", "fpn": "FPN", "aff": "AFF", "awf": "AWF", "awf_light": "Light AWF", "bifpn": "BiFPN"},
    "loss": {"iou": "IoU loss", "ciou": "CIoU", "giou": "GIoU", "eiou": "EIoU", "focal_eiou": "Focal-EIoU"}
    | {"nwd": "NWD", "wiou": "WIoU", "siou": "SIoU", "inner_iou": "Inner-IoU"},
    "levels": {"p2_p5": "P2 head"},
    "pool": {"spp": "SPP", "sppf": "SPPF"},
    "upsample": {"dysample": "DySample", "bilinear": "Bilinear upsampling"},
    "downsample": {"spd": "SPD-Conv"},
}


def make_tick_columns(summary: StudySummary) -> list[Column]:
    """Return a column for each of the study's `components`, or by default for each option that a row selects."""
    components = summary.study.components
    if components is None:
        components = _derive_components(summary)
    return [
        make_column(name, (_make_tick_cell(summary, row, overrides) for row in summary.rows), "tick")
        for name, overrides in components.items()
    ]


def _make_tick_cell(summary: StudySummary, row: RowSummary, overrides: Sequence[str]) -> Cell:
    """Return a tick if `row` has all `overrides`, or a dash if that is unknown. `key=a,b` accepts either value."""
    if row.is_external:
        return Cell("-", tone="quiet")
    values = {get_override_key(text): text.partition("=")[2] for text in (*summary.study.overrides, *row.overrides)}
    if row.settings:  # includes the options that a preset selects
        values |= row.settings.options
    elif not all(get_override_key(override) in values for override in overrides):
        return Cell("-", tone="quiet")
    accepted = {get_override_key(override): override.partition("=")[2] for override in overrides}
    return Cell(TICK * all(values.get(key) in (text, *text.split(",")) for key, text in accepted.items()))


def _derive_components(summary: StudySummary) -> dict[str, list[str]]:
    """Return the group options in the rows' overrides that some trained rows have, except the preset's own."""
    rows = [row for row in summary.rows if not row.is_external]
    reference = next((row.settings for row in (summary.baseline, *rows) if row.settings), None)
    if reference is None:
        return {}
    preset_options = read_preset_choices(reference.options["model"])
    # Options that are in exactly the same rows, such as an attention and its placement, are one component.
    options_by_ticks: dict[tuple[bool, ...], list[tuple[str, str]]] = {}
    selected = ((get_override_key(text), text.partition("=")[2]) for row in rows for text in row.overrides)
    for group, option in dict.fromkeys(selected):
        is_default = option == reference.options.get(group) == preset_options.get(group)
        if group in reference.options and group not in NON_COMPONENT_GROUPS and not is_default:
            ticks = tuple(_make_tick_cell(summary, row, [f"{group}={option}"]).text == TICK for row in rows)
            if any(ticks) and not all(ticks):
                options_by_ticks.setdefault(ticks, []).append((group, option))
    components = {}
    for options in options_by_ticks.values():
        named_options = [pair for pair in options if pair[0] != "placement"] or options
        name = " + ".join(_format_option_name(*pair) for pair in named_options)
        components[name] = [f"{group}={option}" for group, option in options]
    return components if len(components) <= MAX_DERIVED_COMPONENTS else {}


def _format_option_name(group: str, option: str) -> str:
    if option == "none":
        return f"No {group}"
    words = option.replace("_", " ")
    return OPTION_NAMES.get(group, {}).get(option) or f"{words[:1].upper()}{words[1:]} {group}"
