"""Arguments of the commands that use a trained model."""

import os
import re
from typing import TYPE_CHECKING, Annotated

import typer

from skyablate.errors import SkyablateError

if TYPE_CHECKING:
    from skyablate.inference.tiling import Tiling

ModelName = Annotated[
    str, typer.Argument(metavar="RUN", help="A run directory or id, `best`, an export, or a YOLO .pt file.")
]
TileSize = Annotated[
    int | None, typer.Option(metavar="PIXELS", help="Also run on tiles of this size, in pixels of the original image.")
]
TileOverlap = Annotated[float | None, typer.Option(help="The overlap of adjacent tiles, as a fraction; default 0.2.")]
ClassMatch = Annotated[
    str | None,
    typer.Option(help="Map the model's classes to the dataset's: `order`, `names`, or pairs as in person=pedestrian."),
]


def is_override(argument: str) -> bool:
    """Return whether `argument` is a Hydra override. A file may have such a name too, as in `epoch=9.pt`."""
    return bool(re.match(r"[+~]*[\w.@/]+=|~[\w.]+$", argument)) and not os.path.lexists(argument)


def parse_tiling(size: int | None, overlap: float | None) -> "Tiling | None":
    from skyablate.inference.tiling import Tiling

    if size is None:
        if overlap is not None:
            raise SkyablateError("--tile-overlap needs --tile.")
        return None
    return Tiling(size) if overlap is None else Tiling(size, overlap)
