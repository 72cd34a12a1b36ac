"""`skyablate data`: download a dataset, or check one."""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from skyablate.cli.arguments import AsJson, Overrides
from skyablate.cli.terminal import TerminalReporter, print_json, print_renderable
from skyablate.errors import SkyablateError

if TYPE_CHECKING:
    from skyablate.records import Split

data_app = typer.Typer(help="Download a public dataset, or check a local one.", no_args_is_help=True)


class PublicDataset(StrEnum):
    VISDRONE = "visdrone"
    HIT_UAV = "hit_uav"


@data_app.command("check")
def check_dataset(
    path: Annotated[Path, typer.Argument(help="A dataset's directory, data.yaml or COCO JSON file.")],
    overrides: Overrides = None,
    as_json: AsJson = False,
    sheet: Annotated[
        Path | None,
        typer.Option(
            help="Output image for augmented samples. NAME-labels.png and .pdf are written beside it.",
            show_default="data-check.jpg",
        ),
    ] = None,
    no_sheet: Annotated[
        bool, typer.Option("--no-sheet", help="Draw neither samples nor the label distribution.")
    ] = False,
) -> None:
    """Detect a dataset's format, validate it, and print its statistics and the command that trains on it."""
    from skyablate.report.data_views import format_data_check_notes, render_data_check
    from skyablate.studies.data_check import check_data, resolve_sheet_path

    with TerminalReporter() as reporter:
        reporter.report_progress("Reading labels", 0, 1)
        report, split = check_data(
            path, overrides or [], None if no_sheet else resolve_sheet_path(path, sheet), reporter
        )
    report["label_figure"] = report["sheet"] and _save_label_figure(split, Path(report["sheet"]))
    if as_json:
        print_json(report)
    else:
        print(f"{report['root']} is in {report['format']} format.")
        print_renderable(render_data_check(report))
        print("\n".join(format_data_check_notes(report)))
    if report["error"]:
        raise SkyablateError(report["error"])


def _save_label_figure(split: "Split", sheet_path: Path) -> str:
    """Write the label distribution of `split` beside the sample sheet, and return the path of its PNG file."""
    from skyablate.data.label_distribution import compute_label_distribution
    from skyablate.report.plots.label_distribution import save_label_distribution

    path = sheet_path.with_name(f"{sheet_path.stem}-labels.png")
    save_label_distribution(compute_label_distribution(split), path)
    return str(path)


@data_app.command("download")
def download_dataset(
    name: Annotated[PublicDataset, typer.Argument(help="The dataset.")],
    root: Annotated[Path | None, typer.Option(help="Output directory.", show_default="datasets/NAME")] = None,
    mirror: Annotated[
        str | None, typer.Option(envvar="SKYABLATE_MIRROR", help="Base URL of a mirror with the same zip files.")
    ] = None,
    if_absent: Annotated[bool, typer.Option("--if-absent", help="Do nothing if --root contains data.")] = False,
) -> None:
    """Download and extract a public dataset. Repeating the command resumes an interrupted download."""
    from skyablate.data.download import SOURCES, install_dataset, is_dataset_absent

    source, root = SOURCES[name], (root or Path("datasets", name)).expanduser().absolute()
    if if_absent and not is_dataset_absent(source, root):
        return
    with TerminalReporter() as reporter:
        reporter.report_message(source.license_notice)
        image_counts = install_dataset(source, root, mirror, reporter)
    summary = ", ".join(f"{image_counts[split]:,} {split}" for split in ("train", "val", "test"))
    command = shlex.join(["skyablate", "train", f"data={name}", f"data.root={root}"])
    print(f"{root} contains {summary} images. To train on it:\n  {command}")
