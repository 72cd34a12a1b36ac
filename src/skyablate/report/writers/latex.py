r"""Render tables to `\input` into a paper. They need only booktabs and graphicx, and compile under any engine."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from skyablate.report.caption import Caption
from skyablate.report.document import TICK, Cell, Column, Report, Statement, Table

_GREEK_NAMES = ("alpha", "beta", "gamma", "delta", "epsilon", "lambda", "mu", "sigma", "tau", "Delta")
_REPLACEMENTS = {
    **{character: f"\\{character}" for character in "&%#_{}"},
    # After `\\` or a rule, LaTeX would parse these as its argument.
    **{character: f"{{{character}}}" for character in "[]*"},
    **{letter: rf"\ensuremath{{\{name}}}" for letter, name in zip("αβγδελμστΔ", _GREEK_NAMES, strict=True)},
    "\\": r"\textbackslash{}",
    "$": r"\ensuremath{\$}",  # in text mode it may use a bitmap font, which publishers reject
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "“": "``",
    "”": "''",
    "±": r"\ensuremath{\pm}",
    TICK: r"\ensuremath{\checkmark}",
    "²": r"\textsuperscript{2}",
}
# pdfTeX fails on a character that no package defines, so this macro prints its code point instead.
_CHARACTER_MACRO = r"""\providecommand{\skychar}[2]{%
  \ifdefined\Umathchar #1\else\ifdefined\CJKfamily #1\else
  \ifcsname u8:\detokenize{#1}\endcsname #1\else{[U+#2]}\fi\fi\fi}"""
_TICK_MACRO = r"\providecommand{\checkmark}{\surd}"  # amssymb has the usual symbol
_ALIGNMENTS = {"number": "r", "tick": "c"}
MAX_TICK_HEADING_LENGTH = 32  # of all tick columns together; longer headings are rotated
PROSE_WIDTH_FRACTION = 0.8  # of `\linewidth`, divided among the wrapped columns
MAX_UNWRAPPED_LENGTH = 40
MAX_COLUMNS = 11  # excluding the row labels and the ticks


def render_latex_files(report: Report, caption: Caption) -> dict[str, str]:
    """Return the source of each table by file name: `table.tex` for the main table, and `tables/NAME.tex`."""
    files = {}
    for chapter in report.chapters:
        for table in chapter.tables:
            file = "table.tex" if table is report.main_table else f"tables/{table.name}.tex"
            files[file] = _render_table(report, caption, table, chapter.statements)
    return files


def _escape_character(character: str) -> str:
    if character in _REPLACEMENTS:
        return _REPLACEMENTS[character]
    if character.isascii():
        return character if character.isprintable() else ""
    return rf"\protect\skychar{{{character}}}{{{ord(character):04X}}}"


def _escape_text(text: str) -> str:
    escaped = re.sub("-(?=-)", "-{}", "".join(map(_escape_character, " ".join(text.split()))))
    return re.sub(r"(?<![^\s(])'(?=[^\s'][^']*'(?!\w))", "`", escaped)  # LaTeX prints ' as a closing quote


def _render_table(report: Report, caption: Caption, table: Table, statements: Sequence[Statement]) -> str:
    """Return a `table*` float. Its notes include the chapter's `statements`, since a paper omits the chapter."""
    title = report.title if report.title.endswith((".", "?", "!")) else f"{report.title}."
    has_best = any(cell.is_best for column in table.columns for cell in column.cells)
    sentences = [report.demo_notice, title, f"{table.title}.", caption.text, "The best values are in bold." * has_best]
    notes = " ".join([*(statement.text for statement in statements), *table.notes, caption.details])
    body = [
        r"\begin{table*}[tp]",
        r"\centering",
        rf"\caption{{{_escape_text(' '.join(sentences))}}}",
        rf"\label{{tab:{re.sub('[^A-Za-z0-9]+', '-', f'{report.key}-{table.name}')}}}",
        r"\medskip\small\setlength{\tabcolsep}{4pt}",
        *(line for columns in _split_columns(table) for line in _render_tabular(columns)),
        rf"\parbox{{\linewidth}}{{\footnotesize\sloppy {_escape_text(notes)}}}",
        r"\end{table*}",
    ]
    macros = [_CHARACTER_MACRO] if any(r"\skychar" in line for line in body) else []
    macros += [_TICK_MACRO] if any(r"\checkmark" in line for line in body) else []
    return "\n".join([r"% Needs \usepackage{booktabs,graphicx}", *macros, *body]) + "\n"


def _split_columns(table: Table) -> list[list[Column]]:
    """Split a wide table into equal blocks with row labels, because scaling it to the page would be illegible."""
    label_column, *columns = (column for column in table.columns if not column.is_secondary)
    if label_column.heading == "Row":
        label_column = replace(label_column, heading="Method")
    ticks = [column for column in columns if column.kind == "tick"]
    columns = [column for column in columns if column.kind != "tick"]
    block_size = math.ceil(len(columns) / math.ceil(len(columns) / MAX_COLUMNS)) if columns else 1
    first, *others = [columns[start : start + block_size] for start in range(0, len(columns) or 1, block_size)]
    return [[label_column, *block] for block in ([*ticks, *first], *others)]


def _render_tabular(columns: Sequence[Column]) -> list[str]:
    width = PROSE_WIDTH_FRACTION / max(2, sum(map(_is_wrapped, columns)))
    cells = [[_render_cell(cell, column) for cell in column.cells] for column in columns]
    for index, column in enumerate(columns):
        if _is_wrapped(column):
            cells[index] = [rf"\parbox[t]{{{width:.2f}\linewidth}}{{\raggedright {tex}\strut}}" for tex in cells[index]]
    alignments = "".join(_ALIGNMENTS.get(column.kind, "l") for column in columns)
    is_rotated = sum(len(column.heading) for column in columns if column.kind == "tick") > MAX_TICK_HEADING_LENGTH
    headings = (
        rf"\rotatebox{{90}}{{{_escape_text(column.heading)}}}"
        if is_rotated and column.kind == "tick"
        else _escape_text(column.heading)
        for column in columns
    )
    return [
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{@{{}}{alignments}@{{}}}}",
        r"\toprule",
        " & ".join(headings) + r" \\",
        r"\midrule",
        *(" & ".join(row) + r" \\" for row in zip(*cells, strict=True)),
        r"\bottomrule",
        r"\end{tabular}}\par\smallskip",
    ]


def _is_wrapped(column: Column) -> bool:
    return column.kind == "prose" and max(len(str(cell)) for cell in column.cells) > MAX_UNWRAPPED_LENGTH


def _render_cell(cell: Cell, column: Column) -> str:
    text, detail = _escape_text(cell.text), _escape_text(cell.detail)
    if column.kind == "number":
        text, detail = (re.sub(r"-(?=\d)", r"\\ensuremath{-}", part) for part in (text, detail))
        # The asterisk extends outside the column, so that the digits stay aligned.
        text = text.replace("{*}", r"\rlap{*}")
    if cell.is_best:
        text = rf"\textbf{{{text}}}"
    return rf"{text}\,{{\scriptsize {detail}}}" if detail else text
