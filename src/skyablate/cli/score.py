"""`skyablate score`: score a detections file from any detector."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from skyablate.cli.arguments import AsJson
from skyablate.cli.terminal import print_json, print_renderable


class Engine(StrEnum):
    FAST = "fast"
    PYCOCOTOOLS = "pycocotools"


class DatasetFormat(StrEnum):
    VISDRONE = "visdrone"
    YOLO = "yolo"
    COCO = "coco"
    VOC = "voc"


class SplitBy(StrEnum):
    SEQUENCE = "sequence"
    IMAGE = "image"


def score_detections(
    dataset: Annotated[Path, typer.Argument(help="A dataset in VisDrone, YOLO, COCO or VOC format.")],
    detections: Annotated[
        Path, typer.Argument(help="COCO results, or a directory of a run, predictions, VisDrone or YOLO results.")
    ],
    as_json: AsJson = False,
    engine: Annotated[Engine, typer.Option(help="The COCO evaluator. Both give the same results.")] = Engine.FAST,
    split: Annotated[str, typer.Option(help="The split to score: train, val or test.")] = "val",
    max_detections: Annotated[int, typer.Option(min=1, help="Limit per image, across classes (coco protocol).")] = 500,
    confidence: Annotated[
        float | None, typer.Option(min=0, max=1, help="Confidence threshold for the error rates. Default: best F1.")
    ] = None,
    data_format: Annotated[
        DatasetFormat | None, typer.Option("--format", help="The label format to read, if DATASET has several.")
    ] = None,
    classes: Annotated[
        str | None, typer.Option(help="The detector's class names in order, such as car,bus. Default: the dataset's.")
    ] = None,
    first_class: Annotated[
        int | None, typer.Option(min=0, max=1, help="The id of the first class in JSON or YOLO results: 0 or 1.")
    ] = None,
    val_share: Annotated[
        float, typer.Option(min=0, max=0.99, help="Score only the images that this data.val_share holds out.")
    ] = 0,
    split_by: Annotated[SplitBy, typer.Option(help="The data.split_by for --val-share.")] = SplitBy.SEQUENCE,
) -> None:
    """Score detections under the coco protocol and, on VisDrone, the official one."""
    # Imported here to keep `--help` fast.
    from skyablate.data.scoring_inputs import read_scoring_inputs
    from skyablate.metrics import scoring
    from skyablate.report.data_views import render_scores

    scored_split, image_detections = read_scoring_inputs(
        dataset,
        detections,
        split_name=split,
        data_format=data_format and data_format.value,
        val_fraction=val_share,
        split_by=split_by.value,
        class_names=[name.strip() for name in classes.split(",")] if classes else (),
        first_class=first_class,
    )
    for note in scored_split.notes:
        print(note, file=sys.stderr)
    metrics = scoring.score(
        scored_split, image_detections, max_detections=max_detections, confidence=confidence, engine=engine.value
    )
    if as_json:
        print_json(metrics)
    else:
        print_renderable(render_scores(metrics, scored_split.classes))
