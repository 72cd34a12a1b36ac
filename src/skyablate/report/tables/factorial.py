"""Tables of a grid's factorial analysis: main effects, interactions and F tests."""

from collections.abc import Iterator

from skyablate.analysis.summary_types import FactorialAnalysis, FTest
from skyablate.report.document import Cell, Table, make_column, make_table
from skyablate.report.formatting import MAP50_FORMAT, format_percent


def build_factorial_tables(grid: FactorialAnalysis) -> Iterator[Table]:
    """Yield the main effects, one table per two-factor interaction, and the F tests."""
    levels = [(factor, level) for factor in grid.factors for level in factor.means]
    columns = [
        make_column("Level", (f"{factor.name}={level}" for factor, level in levels), "prose"),
        make_column("mAP50", (format_percent(factor.means[level]) for factor, level in levels)),
        make_column("Effect", (_format_effect(factor.effects[level]) or "baseline" for factor, level in levels)),
    ]
    note = "The mean over the other factors' levels, and its difference from that of the baseline's level."
    yield make_table("effects", "Each factor's effect", columns, [note, grid.note or ""])

    note = "mAP50, and in brackets what the pair adds to the sum of its two changes from the baseline."
    for number, interaction in enumerate(grid.interactions, 1):
        (row_factor, column_factor), means, effects = interaction.factors, interaction.means, interaction.effects
        row_levels, column_levels = (dict.fromkeys(axis_levels) for axis_levels in zip(*means, strict=True))
        columns = [make_column(row_factor, row_levels, "prose")]
        for column_level in column_levels:
            pairs = [(row_level, column_level) for row_level in row_levels]
            cells = (Cell(format_percent(means[pair]), _format_effect(effects[pair], "({})")) for pair in pairs)
            columns.append(make_column(f"{column_factor}={column_level}", cells))
        title = f"Interaction of {row_factor} and {column_factor}"
        yield make_table(f"interaction_{number}", title, columns, [note, grid.note or ""])

    tests = {factor.name: factor.test for factor in grid.factors}
    tests |= {" by ".join(interaction.factors): interaction.test for interaction in grid.interactions}
    yield _build_f_test_table({term: test for term, test in tests.items() if test})


def _format_effect(effect: float, template: str = "{}") -> str:
    """Format `effect`, or return "" for a level of the baseline, whose effect is 0 by definition."""
    return template.format(MAP50_FORMAT.format_signed(effect)) if abs(effect) > 1e-12 else ""


def _build_f_test_table(test_by_term: dict[str, FTest]) -> Table:
    tests = test_by_term.values()
    significant, insignificant = Cell("matters", tone="good"), Cell("not distinguishable", tone="quiet")
    columns = [
        make_column("Term", test_by_term, "prose"),
        make_column(
            "F", (Cell(f"{test.f:.2f}", "({:.3g}, {:.3g})".format(*test.degrees_of_freedom)) for test in tests)
        ),
        make_column("p", ("< 0.001" if test.p < 0.001 else f"{test.p:.3f}" for test in tests)),
        make_column("Verdict", (significant if test.is_significant else insignificant for test in tests), "word"),
    ]
    note = (
        "F tests on the pooled seed variance, with the degrees of freedom reduced for the noisiest row. p is "
        "uncorrected; the verdict is corrected for the number of terms."
    )
    return make_table("grid_tests", "Which terms matter", columns, [note])
