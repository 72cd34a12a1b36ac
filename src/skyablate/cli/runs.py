"""`skyablate runs`."""

from collections import Counter
from pathlib import Path
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.table import Table
from rich.text import Text

from skyablate.cli.arguments import AsJson, Store
from skyablate.cli.terminal import print_json, print_renderable

COLUMN_HEADERS = ("Run", "State", "Model", "Data", "Seed", "Epochs", "mAP50", "mAP50:95")


def print_runs(store: Store = Path("runs"), as_json: AsJson = False) -> None:
    """List the state and main scores of each run in a store."""
    from skyablate.runs.store import summarize_runs

    summaries = summarize_runs(store)
    if as_json:
        print_json(summaries)
    elif not summaries:
        print_renderable(Text(f"There are no runs in {store}."))
    else:
        print_renderable(_build_table(summaries))
        counts = ", ".join(f"{count} {state}" for state, count in Counter(run["state"] for run in summaries).items())
        notice = " Scores on the demo's data or budget are DEMO results." * any(run.get("demo") for run in summaries)
        print_renderable(Text(f"{counts}.{notice}"))
        for run in summaries:
            if "cause" in run:
                print_renderable(Text(f"{run['id']}: {run['cause']}", style="red"))


def _build_table(summaries: list[dict[str, Any]]) -> Table:
    rows = [
        (
            *(str(run.get(key, "-")) for key in ("id", "state", "label", "data", "seed")),
            f"{run.get('epochs_done', '-')}/{run.get('epochs', '-')}",
            *(f"{100 * run[key]:.1f}" if key in run else "-" for key in ("map50", "map50_95")),
        )
        for run in summaries
    ]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header, *cells in zip(COLUMN_HEADERS, *rows, strict=True):
        # A fixed width skips Rich's measuring of every cell, which is slow for a thousand rows.
        width = None if header == "Model" else max(map(cell_len, (header, *cells)))
        table.add_column(header, width=width, no_wrap=header != "Model", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    return table
