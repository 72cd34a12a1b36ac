"""Terminal output of the commands that read a dataset: `data check`, `eval` and `score`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from skyablate.report.formatting import format_percent

MAX_LISTED_DUPLICATES = 5
# Each of these maps a heading to its JSON key.
_SPLIT_COUNTS = {
    "Images": "images",
    "  with no boxes": "background_images",
    "Boxes": "boxes",
    "  most in one image": "most_boxes_in_an_image",
    "Ignored regions and crowds": "ignored_regions",
}
_SMALL_BOX_FRACTIONS = {
    "Too small to match, unless anchors are refitted": "to_match",
    "Too small to train on (a side of 2 px or less)": "to_train_on",
}
_MAP_METRICS = {"mAP50": "map50", "mAP50:95": "map50_95", "mAP75": "map75"}
_ERROR_RATES = {
    "Precision": "precision",
    "Recall": "recall",
    "F1": "f1",
    "False detections (E)": "false_detection_rate",
    "Misses (M)": "miss_rate",
}
_SIZE_METRICS = {"Small (to 32²)": "map_small", "Medium (to 96²)": "map_medium", "Large": "map_large"}
_VISDRONE_METRICS = {
    **{heading.removeprefix("m"): key for heading, key in _MAP_METRICS.items()},
    **{f"AR{limit}": f"ar{limit}" for limit in (1, 10, 100, 500)},
    "Class-mean AP50:95": "class_mean_map50_95",
}


def render_data_check(check_result: Mapping[str, Any]) -> RenderableType:
    """Render the counts, box sizes and repairs in `check_result`, the document that `data check --json` prints."""
    splits, sizes, too_small = check_result["splits"], check_result["sizes"], check_result["too_small"]
    counts = [[title, *(f"{split[key]:,}" for split in splits.values())] for title, key in _SPLIT_COUNTS.items()]
    for title, key in (("Smallest image", "smallest_image"), ("Largest image", "largest_image")):
        counts.append([title, *("{}x{}".format(*split[key]) for split in splits.values())])

    def render_counts(heading: str, key: str, names: Iterable[str]) -> Table:
        rows = ([name, *(f"{split[key].get(name, 0):,}" for split in splits.values())] for name in names)
        return _render_table([heading, *splits], rows)

    parts: list[RenderableType] = [_render_table(["", *splits], counts)]
    parts.append(render_counts("Class", "boxes_per_class", check_result["classes"]))
    split_name = next(iter(splits))
    if box_count := splits[split_name]["boxes"]:
        low, _, median, _, high = sizes["percentiles"].values()
        size_range = f"median {median:.0f} px, 90% in {low:.0f}-{high:.0f}"
        histogram = ["Boxes", *(f"{count / box_count:.1%}" for count in sizes["boxes"].values())]
        small_box_rows = (
            [title, *(f"{fractions[key]:.1%}" for fractions in too_small.values())]
            for title, key in _SMALL_BOX_FRACTIONS.items()
        )
        parts += [
            Text(f"Size of the {split_name} boxes (root of the area): {size_range}"),
            _render_table(["Pixels", *sizes["boxes"]], [histogram]),
            _render_table(["Resolution", *too_small], small_box_rows),
        ]
    if repair_kinds := dict.fromkeys(kind for split in splits.values() for kind in split["repairs"]):
        return Group(*parts, render_counts("Boxes repaired for training", "repairs", repair_kinds))
    return Group(*parts, Text("No box needs a repair."))


def format_data_check_notes(check_result: Mapping[str, Any]) -> list[str]:
    """Return the lines that follow `render_data_check`. They contain paths, so print them without wrapping."""
    duplicates = check_result["in_two_splits"]
    warning = f"Images in two splits, which flatters scores: {len(duplicates):,}"
    lines = [warning if duplicates else "No image is in two splits."]
    for group in duplicates[:MAX_LISTED_DUPLICATES]:
        locations = "; ".join(f"{split} {paths[0]}" for split, paths in group["images"].items())
        lines.append(f"  {group['reason']}: {locations}")
    lines += ["  ... (--json lists all)"] if duplicates[MAX_LISTED_DUPLICATES:] else []
    lines += check_result["notes"]
    if check_result["sheet"]:
        lines.append(f"Augmented samples: {check_result['sheet']}")
        lines.append(f"Label distribution, also as PDF: {check_result['label_figure']}")
    return [*lines, "", "To train on it:", f"  {check_result['command']}"] if check_result["command"] else lines


def render_scores(scores: Mapping[str, Any], class_names: Sequence[str]) -> RenderableType:
    """Render `scores`, keyed by protocol. The `coco` and `visdrone` protocols never appear in the same table."""
    coco = scores["coco"]
    confidence = "n/a" if coco["confidence"] is None else f"{coco['confidence']:.3g}"
    error_rates = {**_ERROR_RATES, f"M at E={100 * coco['common_false_rate']:g}": "miss_rate_at_common_false_rate"}
    class_scores = zip(class_names, coco["ap50_per_class"], coco["ap50_95_per_class"], strict=True)
    class_rows = ([name, *map(_format_score, values)] for name, *values in class_scores)
    parts: list[RenderableType] = [
        Text(f"coco protocol, at most {coco['max_detections']} detections an image (%)", style="bold"),
        _render_score_row(_MAP_METRICS, coco),
        Text(f"All classes pooled, at IoU 0.5 and confidence {confidence}"),
        _render_score_row(error_rates, coco),
        Text("mAP50:95 by object area, in original pixels"),
        _render_score_row(_SIZE_METRICS, coco),
        _render_table(["Class", "AP50", "AP50:95"], class_rows),
    ]
    if visdrone := scores.get("visdrone"):
        title = Text("visdrone protocol (official), at most 500 detections an image (%)", style="bold")
        parts += [title, _render_score_row(_VISDRONE_METRICS, visdrone)]
    return Group(*parts)


def _format_score(fraction: float | None) -> str:
    return "n/a" if fraction is None else format_percent(fraction)


def _render_score_row(key_by_heading: Mapping[str, str], scores: Mapping[str, Any]) -> Table:
    row = [_format_score(scores[key]) for key in key_by_heading.values()]
    return _render_table(key_by_heading, [row], has_row_labels=False)


def _render_table(headings: Iterable[str], rows: Iterable[Iterable[str]], *, has_row_labels: bool = True) -> Table:
    table = Table(box=box.ROUNDED)
    for index, heading in enumerate(headings):
        table.add_column(Text(heading), justify="left" if index == 0 and has_row_labels else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))  # Rich would parse brackets in a plain string as markup
    return table
