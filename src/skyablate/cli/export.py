"""`skyablate export`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from skyablate.cli.arguments import AsJson, ConfigDirs, Overrides, Store
from skyablate.cli.model_arguments import ClassMatch
from skyablate.cli.terminal import TerminalReporter, print_json, print_renderable
from skyablate.errors import SkyablateError
from skyablate.utils.progress import Reporter

if TYPE_CHECKING:
    from skyablate.inference.loading import ModelSource
    from skyablate.records import Split

# A larger drop in mAP50 gives a warning.
MAX_FLOAT_MAP50_DROP, MAX_INT8_MAP50_DROP = 0.002, 0.01


class ExportFormat(StrEnum):
    ONNX = "onnx"
    OPENVINO = "openvino"


def export_model(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run directory or id, `best`, or a YOLO .pt file.")],
    output: Annotated[Path, typer.Option("--out", help="NAME.onnx, NAME.xml (also writes NAME.bin), or a directory.")],
    overrides: Overrides = None,
    requested_format: Annotated[
        ExportFormat | None, typer.Option("--format", help="By default from the suffix of --out, or else onnx.")
    ] = None,
    int8: Annotated[bool, typer.Option("--int8", help="Quantize to INT8, calibrated on the training images.")] = False,
    score: Annotated[bool, typer.Option(help="Compare the mAP with the source model's; needs its dataset.")] = True,
    match: ClassMatch = None,
    store: Store = Path("runs"),
    config_dirs: ConfigDirs = None,
    as_json: AsJson = False,
) -> None:
    """Export a model to ONNX or OpenVINO, and verify the export against it."""
    from skyablate.inference.loading import require_data, resolve_for_evaluation
    from skyablate.inference.model_card import require_extra
    from skyablate.report.formatting import format_demo_notice
    from skyablate.runs.job import read_split
    from skyablate.utils.processes import call_isolated

    export_format, path = _resolve_output(requested_format, output)
    require_extra(export_format, *dict.fromkeys(["onnx", "onnxruntime", export_format]))
    source = resolve_for_evaluation(run, store, [*(overrides or []), "device=cpu"], config_dirs or (), needs_train=int8)
    if source.card:
        raise SkyablateError(f"{run} is already an exported model. Specify its source run or checkpoint.")
    if int8:
        require_data(source)
    settings = source.settings
    with TerminalReporter() as reporter:
        try:
            split = read_split(settings, settings.split) if score and settings.data else None
            train_split = read_split(settings, "train") if int8 else None
        except SkyablateError as error:
            hint = "" if int8 else " To export without it, add --no-score."
            raise SkyablateError(f"{error} If the dataset has moved, add data.root=DIRECTORY.{hint}") from None
        result = call_isolated(_run_export, source, export_format, path, split, train_split, match, reporter=reporter)

    original, exported = result["rows"][:2]
    change = None if original["map50"] is None else exported["map50"] - original["map50"]
    if as_json:
        metadata = {"format": export_format, "int8": int8, "demo": settings.is_demo}
        print_json({**metadata, "map50_difference": change, **result})
    else:
        batch_size = "any batch size" if result["any_batch"] else "batch size 1"
        scope = f"mAP is on {len(split.records)} {split.name} images." if split else "mAP was not measured."
        lines = [
            f"Wrote {' and '.join(result['files'])}: {result['size_mb']:.1f} MB, for any image size and {batch_size}.",
            f"At an untraced input size, the float graph's maximum score error is {result['score_error']:.1e}. {scope}",
            _describe_quantization(result) if int8 else "",
            f"Latency is the median for one {original['input']} input, on {original['device']}.",
            format_demo_notice(settings),
        ]
        print_renderable(Text("\n".join(filter(None, lines))))
        print_renderable(_build_comparison_table(result["rows"]))
    max_drop = MAX_INT8_MAP50_DROP if int8 else MAX_FLOAT_MAP50_DROP
    if change is not None and change < -max_drop:
        reporter.report_message(f"warning: the export loses {-change:.4f} mAP50, more than the expected {max_drop}.")


def _run_export(
    *arguments: *tuple["ModelSource", str, Path, "Split | None", "Split | None", str | None, Reporter],
) -> dict[str, Any]:
    """Call `export_and_compare` in the subprocess, which alone imports torch."""
    from skyablate.utils.processes import freeze_gc_after_imports

    with freeze_gc_after_imports():
        from skyablate.evaluation.export_check import export_and_compare
    return export_and_compare(*arguments)


def _resolve_output(requested_format: ExportFormat | None, output: Path) -> tuple[str, Path]:
    """Return the export format and the path of the model file."""
    from skyablate.inference.loading import DEFAULT_EXPORT_STEM
    from skyablate.inference.model_card import EXPORT_SUFFIXES

    implied_format = next((name for name, suffix in EXPORT_SUFFIXES.items() if output.suffix.lower() == suffix), None)
    export_format = str(requested_format or implied_format or ExportFormat.ONNX)
    suffix = EXPORT_SUFFIXES[export_format]
    if implied_format not in (None, export_format):
        raise SkyablateError(f"--out {output}: --format {export_format} needs the suffix {suffix}.")
    if output.exists() and output.is_dir() == bool(implied_format):
        raise SkyablateError(f"--out {output} exists, and must be a file NAME{suffix} or a directory without a suffix.")
    path = output if implied_format else output / f"{DEFAULT_EXPORT_STEM}{suffix}"
    if export_format == ExportFormat.OPENVINO and path.with_suffix(".bin").exists() and not path.exists():
        raise SkyablateError(f"The weights would overwrite {path.with_suffix('.bin')}. Choose another --out.")
    return export_format, path


def _describe_quantization(result: dict[str, Any]) -> str:
    text = f"Weights have {result['weight_bits']} bits. Calibrated on {result['calibration_images']} training images."
    float_layer_count = result["first_in_float"]
    return text + f" The first {float_layer_count} convolutions stay in float for accuracy." * bool(float_layer_count)


def _build_comparison_table(rows: list[dict[str, Any]]) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False)
    columns = {"mAP50": "map50", "mAP50:95": "map50_95", "Network, ms": "network_ms", "Image to boxes, ms": "total_ms"}
    columns = {heading: key for heading, key in columns.items() if rows[0][key] is not None}
    for heading in columns:
        table.add_column(heading, justify="right")
    for index, row in enumerate(rows):
        cells = []
        for key in columns.values():
            digits = 4 if key.startswith("map") else 1
            cells.append(f"{row[key]:.{digits}f}" + f" ({row[key] - rows[0][key]:+.{digits}f})" * (index > 0))
        title = ("Source", "Export", "Export, precision=auto")[index]
        table.add_row(f"{title}: {row['runtime']}, {row['precision']}", *cells)
    return table
