"""`skyablate options`, and the tables appended to the help of `train` and `study`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from typer.core import TyperCommand

from skyablate.cli.arguments import ConfigDirs
from skyablate.cli.terminal import print_renderable

COMMON_KEYS = {
    "data.root=DIR": "The dataset, with data=visdrone, yolo, coco or voc",
    "resolution=1024": "An image's longer side, or native",
    "epochs=50, minutes=10": "The training duration",
    "batch_size=16": "The total over all devices",
    "seed=1": "Determines the initial weights and the data order",
    "weights=FILE": "Start from a YOLO .pt file, or from a run's id",
    "store=DIR": "The directory of the runs; by default runs",
}


def print_options(
    group: Annotated[str | None, typer.Argument(help="Such as model, attention or neck.", show_default=False)] = None,
    config_dirs: ConfigDirs = None,
) -> None:
    """List the config groups, or describe the options of one group and their keys."""
    from skyablate.config.groups import read_options

    if group is None:
        print_renderable(_build_group_table(config_dirs or ()))
        return
    rows = [
        (option.name, Text("\n").join(filter(None, [Text(option.description), Text(" ".join(option.settings), "dim")])))
        for option in read_options(group, *config_dirs or ())
    ]
    print_renderable(_build_table(f"The options of {group}, the default first", rows))


class TrainCommand(TyperCommand):
    """Appends the config groups and common keys to the help."""

    def format_help(self, *arguments: Any) -> None:
        super().format_help(*arguments)
        print_renderable(_build_group_table(()))
        print_renderable(_build_table("Common keys. `--cfg job` prints them all", COMMON_KEYS.items()))
        print_renderable(Text("For example: skyablate train -m neck=aff,bifpn attention=seca,cbam seed=0,1,2"))


class StudyCommand(TyperCommand):
    """Appends the built-in studies to the help."""

    def format_help(self, *arguments: Any) -> None:
        import yaml

        from skyablate.config.groups import EXPERIMENTS_DIRECTORY

        super().format_help(*arguments)
        paths = sorted(EXPERIMENTS_DIRECTORY.glob("*.yaml"))
        titles = [(path.stem, yaml.safe_load(path.read_bytes()).get("title", "")) for path in paths]
        print_renderable(_build_table("Built-in studies", [*titles, ("all", "The studies of every paper")]))
        print_renderable(Text("`skyablate train --help` lists the groups and keys."))


def _build_group_table(config_dirs: Sequence[Path]) -> RenderableType:
    from skyablate.config.groups import GROUP_DESCRIPTIONS, list_groups

    groups = list_groups(*config_dirs)
    rows = [(group, Text(GROUP_DESCRIPTIONS.get(group, ""), "dim"), " ".join(groups[group])) for group in groups]
    return _build_table("Groups, each with its default first. `skyablate options GROUP` describes them", rows)


def _build_table(title: str, rows: Iterable[Sequence[str | Text]]) -> RenderableType:
    table = Table(box=None, show_header=False)
    table.add_column(style="bold cyan", no_wrap=True)
    for row in rows:
        table.add_row(*(Text.assemble(cell) for cell in row))  # Text: brackets in a value are not markup
    for column in table.columns[1:]:
        column.overflow = "fold"
    return Group(Text(title, "bold"), table, Text())
