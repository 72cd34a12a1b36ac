"""`skyablate predict`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from skyablate.cli.arguments import AsJson, Store
from skyablate.cli.model_arguments import ModelName, TileOverlap, TileSize, is_override, parse_tiling
from skyablate.cli.terminal import TerminalReporter, print_json
from skyablate.errors import SkyablateError


def predict_files(
    run: ModelName,
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="SOURCE|KEY=VALUE", help="Images, videos, directories, and overrides: resolution=1504."),
    ],
    output_directory: Annotated[Path, typer.Option("--out", help="The directory for detections.json and drawn files.")],
    confidence: Annotated[float | None, typer.Option(min=0, max=1, help="The score threshold; default 0.25.")] = None,
    tile: TileSize = None,
    tile_overlap: TileOverlap = None,
    classes: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="Keep only these classes, by name or index.")
    ] = None,
    label_formats: Annotated[
        list[str] | None,
        typer.Option("--format", metavar="yolo,coco", help="Also write labels that CVAT and Label Studio import."),
    ] = None,
    draw: Annotated[bool, typer.Option(help="Write a copy of each image and video with its boxes.")] = True,
    store: Store = Path("runs"),
    as_json: AsJson = False,
) -> None:
    """Detect objects in images, directories and videos."""
    from skyablate.inference.label_writers import check_label_outputs
    from skyablate.inference.loading import resolve_for_prediction
    from skyablate.inference.prediction_loop import PredictionOptions, predict_sources
    from skyablate.inference.sources import choose_partial_directory, plan_sources
    from skyablate.inference.tiling import Tiling
    from skyablate.report.formatting import DEMO_LABEL
    from skyablate.utils.processes import call_isolated

    overrides = list(filter(is_override, arguments))
    paths = [Path(argument) for argument in arguments if argument not in overrides]
    if not paths:
        raise SkyablateError("Specify an image, a video or a directory after RUN.")
    options = PredictionOptions(
        parse_tiling(tile, tile_overlap), _split_lists(classes) if classes else None, _split_lists(label_formats or [])
    )
    model = resolve_for_prediction(run, store, overrides, confidence)
    sources = plan_sources(paths, output_directory, draw, lambda warning: print(warning, file=sys.stderr))
    check_label_outputs(options.label_formats, sources, output_directory)
    partial_directory = choose_partial_directory(output_directory)
    try:
        with TerminalReporter() as reporter:
            reporter.report_progress("Loading the model", 0, 1)
            if model.card:  # an exported model does not import torch, so it needs no subprocess
                summary = predict_sources(model, sources, output_directory, options, reporter)
            else:
                summary = call_isolated(predict_sources, model, sources, output_directory, options, reporter=reporter)
    except (KeyboardInterrupt, SystemExit):
        if partial_directory.is_dir():
            print(f"The outputs that were finished before the interrupt are in {partial_directory}.", file=sys.stderr)
        raise

    is_demo, threshold = model.settings.is_demo, model.settings.scoring.min_confidence
    if as_json:
        metadata = {"model": model.path.name, "demo": is_demo, "confidence": threshold}
        print_json({**metadata, **summary})
    else:
        print(
            f"{summary['detections']:,} detections above confidence {threshold:g} in {summary['frames']:,} frames, "
            f"at {summary['fps']:.3g} frames/s ({summary['runtime']}, {summary['precision']})."
        )
        if summary["frames"] and not summary["detections"]:
            print("An undertrained model may need a lower --confidence, such as 0.05.")
        if summary["tiling"]:
            reason = "" if options.tiling else " Very large images are tiled by default, and --tile sets the size."
            print(f"{Tiling(**summary['tiling'])}.{reason}")
        if is_demo:
            print(f"{DEMO_LABEL}: this model was trained with data=demo or budget=demo.")
        outputs = ", ".join(str(output_directory / name) for name in summary["outputs"])
        print(f"Wrote {outputs}{', and the annotated files in the same directory' * draw}.")
    for message in summary["problems"]:
        print(f"error: {message}", file=sys.stderr)
    if summary["problems"]:
        raise typer.Exit(1)


def _split_lists(values: list[str]) -> list[str]:
    """Return the distinct items of a repeatable option whose `values` are comma-separated."""
    return list(dict.fromkeys(item.strip() for value in values for item in value.split(",")))
