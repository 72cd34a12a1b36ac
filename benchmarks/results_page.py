"""Copy tables and plots from a store's reports into docs/results.md, so that no number is entered by hand.

The page marks each section with `<!-- STUDY: PART ... -->`, closed by `<!-- end -->`. STUDY is a study's name, or
`sweep`. PART is `answer`, `conditions`, a table's name or a plot's file name. Run `skyablate report all` first.
"""

import argparse
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from skyablate.errors import SkyablateError
from skyablate.report.builder import get_report_directory, hash_study_results
from skyablate.report.writers import markdown
from skyablate.studies.manifest import manifests_in

MARKER_PATTERN = re.compile(r"(<!-- ([\w-]+): ([\w. ]+) -->\n)(?:(?!<!--).)*(?=<!-- end -->)", re.DOTALL)
PLOT_DIRECTORY = Path("images", "results")


def render_blocks(store: Path, study: str, parts: list[str], page_directory: Path) -> Iterator[str]:
    """Yield the Markdown blocks of `parts`, and copy their plots to `page_directory / PLOT_DIRECTORY`."""
    manifests = [manifest for manifest in manifests_in(store, ["all"]) if manifest.key.startswith(f"{study}-")]
    if len(manifests) != 1:
        matching_keys = ", ".join(manifest.key for manifest in manifests) or "none"
        raise SkyablateError(f"the page needs exactly one table of {study}, and {store} has {matching_keys}.")
    (manifest,) = manifests
    report_directory = get_report_directory(store, manifest)
    build_record = report_directory.read_record()
    if not build_record or not report_directory.is_current(hash_study_results(store, manifest)):
        raise SkyablateError(f"a report is not up to date: skyablate report {manifest.key} --store {store}")
    report = build_record.report
    tables = {table.name: table for chapter in report.chapters for table in chapter.tables}
    # The dataset's images may not be redistributed.
    plots = {Path(plot.image_file).name: plot for plot in report.plots if not plot.has_dataset_image}
    if report.demo_notice:
        yield markdown.render_paragraph(report.demo_notice)
    for part in parts:
        if part == "answer":
            yield from markdown.iter_conclusion_blocks(report)
        elif part == "conditions":
            yield markdown.render_paragraph(report.conditions)
        elif part in tables:
            yield from markdown.iter_table_blocks(tables[part])
        elif part in plots:
            relative_path = PLOT_DIRECTORY / f"{study}-{part}"
            (page_directory / PLOT_DIRECTORY).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(report_directory.path / plots[part].image_file, page_directory / relative_path)
            yield from markdown.iter_plot_blocks(replace(plots[part], files=(relative_path.as_posix(),)))
        else:
            raise SkyablateError(f"the report of {study} has no {part}. It has {', '.join([*tables, *plots])}.")


def update_page(page: Path, store: Path) -> None:
    def render_section(match: re.Match[str]) -> str:
        blocks = filter(None, render_blocks(store, match[2], match[3].split(), page.parent))
        return match[1] + "".join(f"\n{block}\n" for block in blocks) + "\n"

    text = page.read_text("utf-8")
    if 2 * len(MARKER_PATTERN.findall(text)) != text.count("<!--"):
        raise SkyablateError(f"{page} has a malformed or unmatched marker.")
    page.write_text(MARKER_PATTERN.sub(render_section, text), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", type=Path, default=Path("screening"))
    try:
        update_page(Path(__file__).parents[1] / "docs" / "results.md", parser.parse_args().store)
    except SkyablateError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
