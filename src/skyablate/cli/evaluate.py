"""`skyablate eval`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.panel import Panel
from rich.text import Text

from skyablate.cli.arguments import AsJson, ConfigDirs, Overrides, Store
from skyablate.cli.model_arguments import ClassMatch, ModelName, TileOverlap, TileSize, parse_tiling
from skyablate.cli.terminal import TerminalReporter, print_json, print_renderable
from skyablate.errors import SkyablateError


def evaluate_model(
    run: ModelName,
    overrides: Overrides = None,
    store: Store = Path("runs"),
    as_json: AsJson = False,
    tile: TileSize = None,
    tile_overlap: TileOverlap = None,
    match: ClassMatch = None,
    coco_json: Annotated[
        Path | None, typer.Option(help="Write truth.json and detections.json in COCO format to this directory.")
    ] = None,
    submission: Annotated[
        Path | None, typer.Option(help="Write the detections in VisDrone's submission format to this directory.")
    ] = None,
    config_dirs: ConfigDirs = None,
) -> None:
    """Evaluate a model on any split, resolution or dataset, as with split=test, resolution=1504 or data.root=..."""
    from skyablate.data.detection_files import validate_submission_directory, write_visdrone_detections
    from skyablate.evaluation.evaluator import evaluate_source, score_subset
    from skyablate.evaluation.held_out import select_held_out_images
    from skyablate.inference.loading import require_data, resolve_for_evaluation
    from skyablate.metrics.coco import check_coco_json_directory, write_coco_json
    from skyablate.report.data_views import render_scores
    from skyablate.report.formatting import format_demo_notice
    from skyablate.runs.job import read_split
    from skyablate.studies.rescoring import read_rescored
    from skyablate.utils.processes import call_isolated

    tiling = parse_tiling(tile, tile_overlap)
    source = resolve_for_evaluation(run, store, overrides or [], config_dirs or ())
    require_data(source)
    # The best F1 on test would be a choice made on test.
    is_test_of_run = source.format == "run" and source.settings.split == "test"
    val = read_rescored(source.path.parent, source.path.name, "val") if is_test_of_run else None
    if val and source.settings.scoring.confidence is None:
        source = source.with_scoring(confidence=val.result["confidence"] or 0.0)
    settings, scoring = source.settings, source.settings.scoring
    with TerminalReporter() as reporter:
        split = read_split(settings, settings.split)
        if submission and not split.is_visdrone:
            raise SkyablateError("--submission needs VisDrone's ten classes, because it writes their category ids.")
        if submission:
            validate_submission_directory(submission, split)
        if coco_json:
            check_coco_json_directory(coco_json)
        held_out = select_held_out_images(source, split)
        if excluded_count := len(split.records) - len(held_out.records):
            reporter.report_message(f"{excluded_count:,} {split.name} images are also in train, and are not scored.")
        predicted = split if submission else held_out  # a submission has a file for every image
        evaluation = call_isolated(evaluate_source, source, predicted, match, tiling, reporter=reporter)
    scores, detections = score_subset(evaluation, predicted, held_out, settings)
    if coco_json:
        write_coco_json(coco_json, held_out, detections, scoring.max_detections)
    if submission:
        write_visdrone_detections(submission, split, evaluation.detections)
    name, is_int8 = source.path.name, bool(source.card and source.card.int8)
    if as_json:
        metadata = {"model": name, "demo": settings.is_demo, "int8": is_int8, "resolution": settings.resolution}
        metadata |= {"tiling": asdict(tiling) if tiling else None, "split": settings.split, "classes": split.classes}
        print_json({**metadata, "excluded_images": excluded_count, **scores})
        return
    nms = f"NMS at IoU {scoring.nms_iou}{' with box voting' * bool(scoring.voting_iou)}" if scoring.nms else "no NMS"
    header = (
        f"{name}{' (INT8)' * is_int8} on {settings.split} at {settings.input_size_label}; confidence threshold "
        f"{scoring.min_confidence}, {nms}."
    )
    print_renderable(Text(f"{header} {format_demo_notice(settings)}"))
    if mapping := scores["matched_classes"]:
        pairs = (f"{target}: {' + '.join(names) or 'none, so all missed'}" for target, names in mapping.items())
        print_renderable(Text(f"Model classes for each dataset class. {'; '.join(pairs)}."))
    tables = render_scores({"coco": scores, "visdrone": scores.get("visdrone")}, split.classes)
    if tiling:
        tables = Panel(tables, title=str(tiling), subtitle="TILED: not comparable with untiled scores", expand=False)
    print_renderable(tables)
