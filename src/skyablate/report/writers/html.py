"""Render self-contained HTML pages without scripts. Templates receive only the types in `document`."""

import base64
import io
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from skyablate.report.document import Plot, Report

MAX_NARROW_COLUMNS, MIN_DENSE_COLUMNS = 3, 13


def render_html(report: Report, report_directory: Path) -> str:
    """Return the page of `report`, embedding its plots from `report_directory`."""
    return _render_template("report.html", report=report, encode_panels=partial(_encode_panels, report_directory))


def render_html_index(reports: Sequence[Report]) -> str:
    return _render_template("index.html", reports=reports)


def _render_template(name: str, **context: object) -> str:
    loader = PackageLoader("skyablate.report")
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.filters["unicode_minus"] = lambda text: re.sub(r"-(?=\d)", "\N{MINUS SIGN}", text)
    jinja.tests["narrow"] = lambda table: len(table.columns) <= MAX_NARROW_COLUMNS
    jinja.tests["dense"] = lambda table: len(table.columns) >= MIN_DENSE_COLUMNS
    jinja.tests["prose"] = lambda table: any(column.kind == "prose" for column in table.columns[1:])
    return jinja.get_template(name).render(context)


def _encode_panels(report_directory: Path, plot: Plot) -> list[str]:
    """Return a data URL for each panel of `plot`."""
    path = report_directory / plot.image_file
    with Image.open(path) as image:
        image_format, panels = str(image.format), [path.read_bytes()]
        if plot.panel_count > 1:
            width, buffers = image.width // plot.panel_count, [io.BytesIO() for _ in range(plot.panel_count)]
            for index, buffer in enumerate(buffers):
                panel = image.crop((index * width, 0, (index + 1) * width, image.height))
                panel.save(buffer, image_format, quality=78, subsampling=0)
            panels = [buffer.getvalue() for buffer in buffers]
    return [f"data:image/{image_format.lower()};base64,{base64.b64encode(panel).decode()}" for panel in panels]
