"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Options and settings, such as resolution=1024.", show_default=False),
]
ConfigDirs = Annotated[
    list[Path] | None, typer.Option("--config-dir", help="A directory of custom options, laid out like conf/.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check every job and print the plan, without training.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document instead of tables.")]
Store = Annotated[Path, typer.Option(help="The directory that contains the runs.")]
StudyNames = Annotated[
    list[str] | None,
    typer.Argument(metavar="NAME", help="Studies or sweeps; by default the ten latest, or `all`.", show_default=False),
]
WithReport = Annotated[bool, typer.Option("--report", help="Write the full report at the end, even if runs fail.")]
