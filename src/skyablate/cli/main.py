"""The `skyablate` command."""

import io
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from skyablate.cli.cost import show_cost
from skyablate.cli.dashboard import save_dashboard
from skyablate.cli.data import data_app
from skyablate.cli.evaluate import evaluate_model
from skyablate.cli.export import export_model
from skyablate.cli.heatmap import save_heatmaps
from skyablate.cli.options import StudyCommand, TrainCommand, print_options
from skyablate.cli.predict import predict_files
from skyablate.cli.report import report_studies
from skyablate.cli.runs import print_runs
from skyablate.cli.score import score_detections
from skyablate.cli.train import run_studies, train_models
from skyablate.errors import SkyablateError, format_error
from skyablate.utils.processes import disable_telemetry

app = typer.Typer(
    help="Ablation studies of small-object detectors on drone images.",
    epilog="Try it without a dataset: skyablate study lsa_ablation --report",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("train", cls=TrainCommand)(train_models)
app.command("study", cls=StudyCommand)(run_studies)
app.command("options")(print_options)
app.command("report")(report_studies)
app.command("dashboard")(save_dashboard)
app.command("runs")(print_runs)
app.command("cost")(show_cost)
app.command("eval")(evaluate_model)
app.command("score")(score_detections)
app.command("predict")(predict_files)
app.command("heatmap")(save_heatmaps)
app.command("export")(export_model)
app.add_typer(data_app, name="data")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"skyablate {version('skyablate')}")
        raise typer.Exit


@app.callback()
def _prepare_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    disable_telemetry()


def main(arguments: Sequence[str] | None = None) -> None:
    # As under `python -m`, a `_target_` can name a module in the working directory.
    sys.path.append(str(Path.cwd()))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot encode every class name
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        app(arguments, prog_name="skyablate")
    except (SkyablateError, OSError) as error:
        print(f"error: {format_error(error)}", file=sys.stderr)
        sys.exit(2)
