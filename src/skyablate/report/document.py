"""The format-independent content of a report. All text is unescaped: each writer applies its own escaping."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

Tone = Literal["", "good", "bad", "quiet", "warning"]
ColumnKind = Literal["number", "word", "prose", "tick"]  # only prose may wrap
TICK = "\N{CHECK MARK}"


@dataclass(frozen=True)
class Cell:
    text: str = ""
    detail: str = ""  # a less prominent suffix, such as a standard deviation or a footnote mark
    tone: Tone = ""
    tint: float = 0  # in [-1, 1], for formats that can shade a cell
    is_best: bool = False  # whether it has the best value of its column

    def __str__(self) -> str:
        return f"{self.text} {self.detail}".strip()


@dataclass(frozen=True)
class Column:
    heading: str
    cells: tuple[Cell, ...]
    kind: ColumnKind = "number"
    keep_with_previous: bool = False  # applies when a wide table is split
    is_secondary: bool = False  # omitted where the width is limited to a printed page


@dataclass(frozen=True)
class Table:
    name: str  # safe as a file name
    title: str
    columns: tuple[Column, ...]  # the first one holds the row labels
    notes: tuple[str, ...] = ()
    tint_legend: str = ""  # an additional note, for formats that shade cells

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))

    def drop_columns(self, *headings: str) -> "Table":
        return replace(self, columns=tuple(column for column in self.columns if column.heading not in headings))


@dataclass(frozen=True)
class Plot:
    files: tuple[str, ...]  # relative to the report directory: the image that pages show, then other formats
    title: str
    caption: str
    panel_count: int = 1  # panels are self-contained and of equal width, so a narrow page can stack them
    has_dataset_image: bool = False
    is_wide: bool = False  # whether it spans both columns of a paper

    @property
    def image_file(self) -> str:
        return self.files[0]


@dataclass(frozen=True)
class Statement:
    text: str
    tone: Tone = ""


@dataclass(frozen=True)
class Chapter:
    title: str
    statements: tuple[Statement, ...] = ()
    tables: tuple[Table, ...] = ()
    plots: tuple[Plot, ...] = ()
    subchapters: tuple["Chapter", ...] = ()  # collapsed in HTML, and omitted in the terminal

    def iter_plots(self) -> Iterator[Plot]:
        yield from self.plots
        for subchapter in self.subchapters:
            yield from subchapter.iter_plots()


@dataclass(frozen=True)
class Report:
    key: str
    title: str
    demo_notice: str  # empty unless the results come from the demo data or budget
    conditions: str
    answer: str
    highlights: tuple[Statement, ...]
    lead_plot: Plot | None
    chapters: tuple[Chapter, ...]

    @property
    def main_table(self) -> Table:
        return self.chapters[0].tables[0]

    @property
    def plots(self) -> list[Plot]:
        chapter_plots = [plot for chapter in self.chapters for plot in chapter.iter_plots()]
        return [self.lead_plot, *chapter_plots] if self.lead_plot else chapter_plots


def make_column(
    heading: str, values: Iterable[Cell | str], kind: ColumnKind = "number", *, keep_with_previous: bool = False
) -> Column:
    cells = tuple(Cell(value) if isinstance(value, str) else value for value in values)
    return Column(heading, cells, kind, keep_with_previous)


def make_table(name: str, title: str, columns: Sequence[Column], notes: Iterable[str], tint_legend: str = "") -> Table:
    """Return a table without the columns and notes that have no text."""
    nonempty_columns = tuple(column for column in columns if any(cell.text for cell in column.cells))
    return Table(name, title, nonempty_columns, tuple(filter(None, notes)), tint_legend)
