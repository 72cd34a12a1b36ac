"""Render a report as CommonMark with GitHub's table extension. The `iter_*` functions yield Markdown blocks."""

import html
import re
from collections.abc import Iterator

from skyablate.report.document import Cell, Chapter, Plot, Report, Table

ALIGNMENTS = {"number": "--:", "tick": ":-:"}


def render_markdown(report: Report) -> str:
    blocks = [f"# {_escape_text(report.title)}"]
    if report.demo_notice:
        blocks.append(f"> **{_escape_text(report.demo_notice)}**")
    blocks += [*iter_conclusion_blocks(report), render_paragraph(report.conditions)]
    if report.lead_plot:
        blocks += iter_plot_blocks(report.lead_plot)
    for chapter in report.chapters:
        blocks += _iter_chapter_blocks(chapter, "##")
    return "\n\n".join(filter(None, blocks)) + "\n"


def render_paragraph(text: str) -> str:
    """Escape `text`, including a leading list marker: a sentence may start with a row name such as `+ AFF`."""
    return re.sub(r"^(\d*)([-+.)])(?=\s|-|$)", r"\1\\\2", _escape_text(text))


def iter_conclusion_blocks(report: Report) -> Iterator[str]:
    yield f"**{_escape_text(report.answer)}**"
    yield "\n".join(f"- {render_paragraph(highlight.text)}" for highlight in report.highlights)


def iter_table_blocks(table: Table) -> Iterator[str]:
    rows = [
        [_escape_text(column.heading) for column in table.columns],
        [ALIGNMENTS.get(column.kind, ":--") for column in table.columns],
        *(list(map(_render_cell, row)) for row in table.rows),
    ]
    yield f"**{_escape_text(table.title)}**"
    yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
    yield render_paragraph(" ".join(table.notes))


def iter_plot_blocks(plot: Plot) -> Iterator[str]:
    yield f"![{_escape_text(plot.title)}]({plot.image_file})"
    yield render_paragraph(plot.caption)


def _iter_chapter_blocks(chapter: Chapter, heading_prefix: str) -> Iterator[str]:
    yield f"{heading_prefix} {_escape_text(chapter.title)}"
    yield from (render_paragraph(statement.text) for statement in chapter.statements)
    for table in chapter.tables:
        yield from iter_table_blocks(table)
    for plot in chapter.plots:
        yield from iter_plot_blocks(plot)
    for subchapter in chapter.subchapters:
        yield from _iter_chapter_blocks(subchapter, f"{heading_prefix}#")


def _render_cell(cell: Cell) -> str:
    if cell.is_best:
        return f"**{_escape_text(cell.text)}** {_escape_text(cell.detail)}".strip()
    return _escape_text(str(cell))


def _escape_text(text: str) -> str:
    return html.escape(re.sub(r"[\\`*_\[\]|$~#]", r"\\\g<0>", " ".join(text.split())), quote=False)
