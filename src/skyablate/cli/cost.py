"""`skyablate cost`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from skyablate.cli.arguments import AsJson, ConfigDirs, Store
from skyablate.cli.model_arguments import is_override
from skyablate.cli.terminal import TerminalReporter, print_json, print_renderable
from skyablate.errors import SkyablateError
from skyablate.utils.progress import Reporter

if TYPE_CHECKING:
    from skyablate.config.schema import Settings
    from skyablate.inference.loading import ModelSource

    Model = ModelSource | tuple[Settings, int]

MAX_FRAME_SIDE = 16_384
DEFAULT_DEPTH = 3


def show_cost(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN] KEY=VALUE", help="A run or a .pt file, or options such as model=sky_n.", show_default=False
        ),
    ] = None,
    num_classes: Annotated[
        int | None, typer.Option("--classes", min=1, max=10_000, help="By default that of `classes=`, or else 10.")
    ] = None,
    frame: Annotated[
        str | None, typer.Option(help="The image size, such as 1920x1080. By default a square, or 1360x765 if native.")
    ] = None,
    show_layers: Annotated[bool, typer.Option("--layers", help="Also list each layer and its output shape.")] = False,
    depth: Annotated[
        int | None, typer.Option(min=1, help="The nesting depth of the listed layers; default 3. Implies --layers.")
    ] = None,
    config_dirs: ConfigDirs = None,
    store: Store = Path("runs"),
    as_json: AsJson = False,
) -> None:
    """Show the parameters, GFLOPs, size and latency of a run, or of options under budget=paper. Needs no dataset."""
    from skyablate.utils.processes import call_isolated

    image_size = None if frame is None else _parse_frame_size(frame)
    model = _resolve_model(arguments or [], num_classes, config_dirs or [], store)
    with TerminalReporter() as reporter:
        reporter.report_progress("Measuring", 0, 1)
        costs = call_isolated(_measure_cost, model, image_size, depth or DEFAULT_DEPTH, reporter=reporter)
    if as_json:
        print_json(costs)
        return
    if show_layers or depth:
        print_renderable(_build_layer_table(costs["layers"]))
    table = Table("Part", box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("Parameters", justify="right")
    table.add_column("GFLOPs", justify="right")
    for name, part in {**costs["parts"], "total": costs}.items():
        table.add_row(name, f"{part['parameters']:,}", f"{part['gflops']:.2f}")
    print_renderable(table)
    if costs["scored_input"] != costs["gflops_input"]:
        print_renderable(
            Text(f"A {frame} frame is evaluated at {costs['scored_input']}: {costs['scored_gflops']:.2f} GFLOPs.")
        )
    latency = costs["latency"]
    summary = (
        f"{costs['classes']} classes, input {costs['gflops_input']}, {costs['size_mb']:.1f} MB at 16 bits.\n"
        f"The network takes {latency['network']['median_ms']:.1f} ms (p95 {latency['network']['p95_ms']:.1f}) "
        f"at batch size 1, {latency['precision']}, on {latency['device']}."
    )
    print_renderable(Text(summary))


def _resolve_model(arguments: list[str], num_classes: int | None, config_dirs: list[Path], store: Path) -> "Model":
    """Return the trained model that `arguments` name, or else the settings and the class count of an untrained one."""
    from skyablate.config.composer import Composer
    from skyablate.config.overrides import get_override_key, normalize_override

    names = [argument for argument in arguments if not is_override(argument)]
    overrides = [normalize_override(argument) for argument in arguments if argument not in names]
    overrides = [override for override in overrides if get_override_key(override).partition(".")[0] != "data"]
    if not names:
        settings = Composer(config_dirs).compose_settings(["budget=paper", *overrides])
        return settings, num_classes or len(settings.classes.merge) or 10
    if len(names) > 1:
        raise SkyablateError(f"`cost` takes one model and KEY=VALUE overrides, not {' and '.join(names)}.")
    if num_classes:
        raise SkyablateError(f"--classes cannot be set for {names[0]}: a trained model has its own classes.")
    from skyablate.inference.loading import resolve_for_evaluation

    return resolve_for_evaluation(names[0], store, overrides, config_dirs)


def _build_layer_table(layers: list[dict[str, Any]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("Layer", "Type", "Output"):
        table.add_column(title, overflow="fold")
    for title in ("Parameters", "GFLOPs"):
        table.add_column(title, justify="right", no_wrap=True)
    for layer in layers:
        shapes = " ".join("x".join(map(str, shape)) for shape in layer["output_shapes"])
        table.add_row(Text(layer["name"]), layer["type"], shapes, f"{layer['parameters']:,}", f"{layer['gflops']:.3f}")
    return table


def _measure_cost(model: "Model", image_size: tuple[int, int] | None, depth: int, _: Reporter) -> dict[str, Any]:
    """Call `measure_model_cost` in the subprocess, which alone imports torch."""
    from skyablate.utils.processes import freeze_gc_after_imports

    with freeze_gc_after_imports():
        from skyablate.evaluation.layer_summary import measure_model_cost
    return measure_model_cost(model, image_size, depth)


def _parse_frame_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d{0,4})x([1-9]\d{0,4})", text)
    if not match or max(map(int, match.groups())) > MAX_FRAME_SIDE:
        raise SkyablateError(f"--frame {text}: expected WIDTHxHEIGHT, such as 1920x1080, each up to {MAX_FRAME_SIDE}.")
    return int(match[1]), int(match[2])
