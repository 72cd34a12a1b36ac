"""`skyablate heatmap`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from skyablate.cli.arguments import Store
from skyablate.cli.model_arguments import is_override
from skyablate.cli.terminal import TerminalReporter
from skyablate.errors import SkyablateError
from skyablate.utils.progress import Reporter

if TYPE_CHECKING:
    from skyablate.inference.loading import ModelSource

MAX_MODELS, MAX_IMAGES, MAX_IMAGE_SIDE, DPI = 16, 32, 1400, 400
FIGURE_FILES, RECORD_FILE = ("heatmap.png", "heatmap.pdf"), "heatmap.json"


class Method(StrEnum):
    LAYERCAM = "layercam"
    GRADCAM = "gradcam"


CITATIONS = {Method.LAYERCAM: "LayerCAM (Jiang et al., 2021)", Method.GRADCAM: "Grad-CAM (Selvaraju et al., 2017)"}


def save_heatmaps(
    arguments: Annotated[
        list[str], typer.Argument(metavar="RUN|KEY=VALUE", help="Runs or .pt files, and overrides: resolution=1504.")
    ],
    image_paths: Annotated[list[Path], typer.Option("--image", help="An image file. Repeat it for more rows.")],
    output_directory: Annotated[Path, typer.Option("--out", help="The directory for heatmap.png and heatmap.pdf.")],
    layer: Annotated[
        str | None, typer.Option(help="A name from `cost --layers`. By default, every level of the head's input.")
    ] = None,
    classes: Annotated[
        str | None, typer.Option("--classes", "--class", help="Names or indices, such as car,van. By default all.")
    ] = None,
    method: Annotated[Method, typer.Option(help="How gradients weight the activations.")] = Method.LAYERCAM,
    labels: Annotated[list[str] | None, typer.Option("--label", help="A column's title. Give one per RUN.")] = None,
    store: Store = Path("runs"),
) -> None:
    """Draw the activation maps of several runs side by side."""
    from skyablate.inference.loading import resolve_for_prediction
    from skyablate.report.formatting import DEMO_LABEL
    from skyablate.report.model_labels import label_models
    from skyablate.report.plots.heatmap import plot_heatmaps
    from skyablate.report.plots.style import use_report_style
    from skyablate.utils.files import atomic_directory
    from skyablate.utils.processes import call_isolated

    overrides = list(filter(is_override, arguments))
    names = [argument for argument in arguments if argument not in overrides]
    if not 1 <= len(names) <= MAX_MODELS or len(image_paths) > MAX_IMAGES:
        raise SkyablateError(f"Specify 1 to {MAX_MODELS} runs and at most {MAX_IMAGES} images.")
    if labels and len(labels) != len(names):
        raise SkyablateError(f"There are {len(labels)} --label options for {len(names)} runs. Give one per run.")
    image_paths, output_directory = [path.expanduser() for path in image_paths], output_directory.expanduser()
    _check_paths(image_paths, output_directory)
    sources = [resolve_for_prediction(name, store, overrides, None) for name in names]
    labels = labels or label_models(sources)
    with TerminalReporter() as reporter:
        images, maps = call_isolated(_compute_maps, sources, image_paths, layer, classes, method, reporter=reporter)

    caption = (
        f"{CITATIONS[method]} for {classes or 'all classes'} at {layer or 'the input of the head'}. "
        "Each panel is scaled to its own range."
    )
    record = {
        "caption": caption,
        "columns": [{"label": label, "model": source.path.name} for label, source in zip(labels, sources, strict=True)],
        "images": [path.name for path in image_paths],
        "overrides": overrides,
    }
    with atomic_directory(output_directory) as directory, use_report_style():
        figure = plot_heatmaps(images, maps, labels)
        for name in FIGURE_FILES:
            figure.savefig(directory / name, dpi=DPI)
        (directory / RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    print(f"{caption}\nWrote {' and '.join(str(output_directory / name) for name in FIGURE_FILES)}.")
    if any(source.settings.is_demo for source in sources):
        print(f"{DEMO_LABEL}: the figure has a model that was trained with data=demo or budget=demo.")


def _check_paths(image_paths: list[Path], output_directory: Path) -> None:
    """Raise if an image is missing, or if an output would replace a file that this command did not write."""
    for path in image_paths:
        if not path.is_file():
            raise SkyablateError(f"--image {path} is not a file.")
    if output_directory.exists() and not output_directory.is_dir():
        raise SkyablateError(f"--out {output_directory} is a file, not a directory.")
    try:
        is_previous_output = {"caption", "columns"} <= set(json.loads((output_directory / RECORD_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        is_previous_output = False
    for path in (output_directory / name for name in (*FIGURE_FILES, RECORD_FILE)):
        if path.exists() and (not is_previous_output or any(map(path.samefile, image_paths))):
            raise SkyablateError(f"{path} is an input or not an output of `heatmap`. Move it, or choose another --out.")


def _compute_maps(
    sources: list["ModelSource"],
    image_paths: list[Path],
    layer: str | None,
    classes: str | None,
    method: Method,
    reporter: Reporter,
) -> tuple[list[Any], list[list[Any]]]:
    """Return the reduced images, and the maps by model and image. It runs in a subprocess, which imports torch."""
    import numpy as np
    from PIL import Image

    from skyablate.inference.class_filter import resolve_class_indices
    from skyablate.inference.predictor import Predictor
    from skyablate.utils.processes import freeze_gc_after_imports

    with freeze_gc_after_imports():
        from skyablate.inference.activation_maps import compute_activation_map

    def reduce_size(array: np.ndarray) -> np.ndarray:
        (image := Image.fromarray(array)).thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE), Image.Resampling.BOX)
        return np.array(image)

    images, maps = [], list[list[Any]]()
    for column, source in enumerate(sources):
        predictor = Predictor.from_source(source)
        detector: Any = predictor.module.requires_grad_(False)  # so no graph is kept before the layer
        maps.append([])
        for row, path in enumerate(image_paths):
            reporter.report_progress("Computing maps", column * len(image_paths) + row, len(sources) * len(image_paths))
            image = predictor.read_image(path)
            if not column:
                images.append(reduce_size(image))
            try:
                indices = None
                if classes is not None:
                    indices = resolve_class_indices([name.strip() for name in classes.split(",")], predictor.classes)
                activation_map = compute_activation_map(detector, predictor.resize_image(image), layer, indices, method)
            except SkyablateError as error:
                raise SkyablateError(f"{source.path.name}: {error}") from None
            maps[-1].append(reduce_size(activation_map))
    return images, maps
