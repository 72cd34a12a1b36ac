"""Render a report with Rich. Every string is wrapped in `Text`, so that brackets in a name are not parsed as markup."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from skyablate.report.document import Cell, Column, Report, Statement, Table

TONE_STYLES = {"": "", "good": "green", "bad": "red", "quiet": "dim", "warning": "yellow"}
COLUMN_GAP = 2
MIN_PROSE_WIDTH = 18


@dataclass(frozen=True)
class ResponsiveTable:
    """A table that never truncates a number. To fit, it removes the spaces around ±, wraps names, and then splits."""

    table: Table

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        # Tick columns would split most tables at a terminal's width.
        label_column, *columns = (column for column in self.table.columns if column.kind != "tick")
        width, label_width = options.max_width, _get_full_width(label_column)
        if len(_split_columns(columns, width - label_width)) > 1:
            columns = [replace(column, cells=tuple(map(_compact_cell, column.cells))) for column in columns]
        blocks = _split_columns(columns, width - _get_min_width(label_column))
        if len(blocks) > 1:
            blocks = _split_columns(columns, width - min(label_width, width // 3))
        for block in blocks:
            yield _render_columns([label_column, *block])
            yield Text()
        yield from (Text(note, style="dim") for note in self.table.notes)


def render_heading(title: str, notice: str) -> list[Text]:
    return [Text(title, style="bold"), *([Text(notice, style="yellow")] if notice else [])]


def render_report(report: Report, *, all_chapters: bool) -> RenderableType:
    """Render the overview and the tables of the first chapter, or of every chapter if `all_chapters`."""
    parts: list[RenderableType] = [*render_heading(report.title, report.demo_notice)]
    parts += [Text(report.conditions, style="dim"), Text(), Text(report.answer, style="bold")]
    parts += _render_statements(report.highlights)
    for chapter in report.chapters if all_chapters else report.chapters[:1]:
        if chapter.tables and chapter.statements:
            parts += [Text(), *_render_statements(chapter.statements)]
        for table in chapter.tables:
            parts += [Text(), Text(table.title, style="bold underline"), ResponsiveTable(table)]
    return Group(*parts)


def _render_statements(statements: Iterable[Statement]) -> list[Text]:
    return [Text(statement.text, style=TONE_STYLES[statement.tone]) for statement in statements]


def _compact_cell(cell: Cell) -> Cell:
    return replace(cell, text=str(cell).replace(" ± ", "±"), detail="")


def _get_full_width(column: Column) -> int:
    return max(cell_len(str(cell)) for cell in column.cells)


def _get_min_width(column: Column) -> int:
    width = min(_get_full_width(column), MIN_PROSE_WIDTH) if column.kind == "prose" else _get_full_width(column)
    return max(width, *map(cell_len, column.heading.split() or [""]))


def _split_columns(columns: Sequence[Column], max_width: int) -> list[list[Column]]:
    """Split `columns` into blocks of at most `max_width` cells, honoring `keep_with_previous` where possible."""

    def is_within_width(block: Sequence[Column]) -> bool:
        return sum(COLUMN_GAP + _get_min_width(column) for column in block) <= max_width

    groups: list[list[Column]] = []
    for column in columns:
        if groups and column.keep_with_previous and is_within_width([*groups[-1], column]):
            groups[-1].append(column)
        else:
            groups.append([column])
    blocks = groups[:1] or [[]]
    for group in groups[1:]:
        if is_within_width(blocks[-1] + group):
            blocks[-1] += group
        else:
            blocks.append(group)
    return blocks


def _render_columns(columns: Sequence[Column]) -> RichTable:
    table = RichTable(box=box.SIMPLE_HEAD, padding=(0, 0, 0, COLUMN_GAP - 1), pad_edge=False, show_edge=False)
    for column in columns:
        width = None if column.kind == "prose" else _get_min_width(column)
        is_number = column.kind == "number"
        table.add_column(Text(column.heading), justify="right" if is_number else "left", overflow="fold", width=width)
    for row in zip(*(column.cells for column in columns), strict=True):
        table.add_row(*(Text(str(cell), style="bold" if cell.is_best else TONE_STYLES[cell.tone]) for cell in row))
    return table
