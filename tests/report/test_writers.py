"""The Markdown, CSV and LaTeX outputs, checked with third-party parsers."""

import csv
import shutil
import statistics
import subprocess

import pytest
from markdown_it import MarkdownIt

from report_cases import BETTER_ROW, FAILED_ROW, ROW_NAMES, SPECIAL_NAMES, UNSTARTED_ROW, WORSE_ROW
from skyablate.runs.run_directory import RunDirectory

requires_latex = pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="no pdflatex or pdftotext on PATH"
)


def parse_markdown(directory):
    return (
        MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse((directory / "report.md").read_text("utf-8"))
    )


def read_markdown_tables(directory):
    """Return each table by title, as a list of dicts from heading to cell text."""
    tables, texts, records = {}, [], []
    for token in parse_markdown(directory):
        if token.type == "inline":
            texts.append("".join(child.content for child in token.children if child.type == "text"))
        elif token.type == "table_open":
            records = tables.setdefault(texts[-1], [])
        elif token.type == "tr_open":
            texts = []
        elif token.type == "tr_close":
            records.append(list(texts))
    return {title: [dict(zip(header, row, strict=True)) for row in rows] for title, (header, *rows) in tables.items()}


def read_csv_records(directory):
    with (directory / "table.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_map50_scores(report, row):
    runs = [RunDirectory(report.store / run_id) for run_id in report.manifest.rows[row].runs.values()]
    return [run.read_result()["map50"] for run in runs if run.is_finished]


@pytest.mark.slow
def test_main_table_shows_n_deviation_difference_and_verdict(edge_case_report):
    rows = {record["Row"]: record for record in read_markdown_tables(edge_case_report.directory)["Accuracy and cost"]}
    assert list(rows) == ROW_NAMES
    scores, baseline_scores = (
        [100 * score for score in read_map50_scores(edge_case_report, row)] for row in (BETTER_ROW, "base")
    )
    assert rows[BETTER_ROW]["mAP50"] == f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}"
    assert rows[BETTER_ROW]["Δ mAP50"] == f"{statistics.mean(scores) - statistics.mean(baseline_scores):+.1f}*"
    verdicts = [rows[name]["Verdict"] for name in (BETTER_ROW, WORSE_ROW, FAILED_ROW, UNSTARTED_ROW)]
    assert verdicts == ["better", "worse", "not tested", "not tested"]
    assert [rows[name]["n"] for name in ("base", FAILED_ROW, UNSTARTED_ROW)] == ["3", "2/3", "0/3"]
    assert rows["base"]["Official AP50"].startswith("98.7")
    assert [name for name in ROW_NAMES if not rows[name]["FPS"]] == [UNSTARTED_ROW]


@pytest.mark.slow
def test_missing_runs_table_lists_failed_and_unstarted_runs(edge_case_report):
    missing_runs = read_markdown_tables(edge_case_report.directory)["Runs without a result"]
    assert [(run["Row"], run["State"]) for run in missing_runs] == [
        (FAILED_ROW, "failed"),
        *[(UNSTARTED_ROW, "missing")] * 3,
    ]


@pytest.mark.slow
def test_paper_table_marks_published_values_and_leaves_unpublished_ones_empty(edge_case_report):
    tables = read_markdown_tables(edge_case_report.directory)
    published = tables["The paper's figures beside ours"][1]
    assert (published["Source"], published["mAP50"], published["mAP50:95"]) == ("paper (not comparable)", "33.2", "")
    assert [record["Outcome"] for record in tables["Claims"]] == [
        "observed as claimed",
        "observed opposite",
        "undecided",
    ]
    for file in ("report.md", "tables/paper.tex"):
        assert "epochs=10, not 200" in (edge_case_report.directory / file).read_text("utf-8")


@pytest.mark.slow
def test_claims_off_protocol_are_observations_at_a_budget_in_every_output(edge_case_report):
    files = ("report.md", "report.html", "claims.csv", "tables/claims.tex")
    for text in (edge_case_report.stdout, *((edge_case_report.directory / file).read_text("utf-8") for file in files)):
        words = " ".join(text.split())
        assert "observed as claimed" in words
        assert "budget=demo, epochs 7" in words
        assert "confirmed" not in words
        assert "contradicted" not in words


def test_demo_report_with_one_seed_has_no_verdict_or_claim_outcome(demo_report):
    tables = read_markdown_tables(demo_report.directory)
    assert not {"Verdict", "95% interval"} & set(tables["Accuracy and cost"][0])
    assert [record["Outcome"] for record in tables["Claims"]] == ["undecided"]
    assert {record["verdict"] for record in read_csv_records(demo_report.directory)} == {""}


@pytest.mark.slow
def test_markdown_escapes_names(edge_case_report):
    tokens = parse_markdown(edge_case_report.directory)
    inline = [child for token in tokens for child in token.children or ()]
    markup_types = {"html_inline", "html_block", "em_open", "code_inline", "link_open"}
    assert not markup_types & {token.type for token in tokens + inline}
    assert [token.type for token in tokens].count("bullet_list_open") == 1
    assert r"\$x\$" in (edge_case_report.directory / "report.md").read_text("utf-8")
    assert list(read_markdown_tables(edge_case_report.directory)["AP50 by class"][0])[1:] == SPECIAL_NAMES
    plot_files = [child.attrs["src"] for child in inline if child.type == "image"]
    assert plot_files
    assert all((edge_case_report.directory / file).is_file() for file in plot_files)


@pytest.mark.slow
def test_csv_has_full_precision_and_escapes_formulas(edge_case_report):
    records = read_csv_records(edge_case_report.directory)
    map50 = {record["row"]: record for record in records if record["measure"] == "map50"}
    assert list(map50) == [f"'{name}" if name in ("=1+1", "+ AFF") else name for name in ROW_NAMES]
    assert "'=1+1" in {record["class"] for record in records}
    worse = map50["'=1+1"]
    assert float(worse["mean"]) == pytest.approx(
        statistics.mean(read_map50_scores(edge_case_report, WORSE_ROW)), abs=1e-15
    )
    assert float(worse["low"]) < float(worse["difference"]) < float(worse["high"]) < 0
    assert float(worse["bootstrap_low"]) < float(worse["mean"]) < float(worse["bootstrap_high"])
    assert (map50[UNSTARTED_ROW]["n"], map50[UNSTARTED_ROW]["mean"]) == ("0", "")
    official = {(record["measure"], record["mean"][:4]) for record in records if record["protocol"] == "visdrone"}
    assert official == {("official_map50", "0.98")}


@pytest.mark.slow
def test_demo_report_is_labeled_in_every_file(demo_report, edge_case_report):
    files = [demo_report.directory / "report.md", *demo_report.directory.glob("**/*.tex")]
    assert len(files) > 5
    assert all("DEMO" in path.read_text("utf-8") for path in files)
    assert {record["demo"] for record in read_csv_records(demo_report.directory)} == {"DEMO"}
    assert "DEMO" in demo_report.stdout
    assert "DEMO" not in edge_case_report.stdout + (edge_case_report.directory / "report.md").read_text("utf-8")


def test_main_table_is_by_class_in_a_per_class_study(demo_report):
    assert "pedestrian" in (demo_report.directory / "table.tex").read_text("utf-8")


def extract_pdf_text(pdf):
    return subprocess.run(["pdftotext", "-layout", pdf, "-"], capture_output=True, text=True, check=True).stdout


@requires_latex
@pytest.mark.parametrize("layout", ["onecolumn", "twocolumn"])
@pytest.mark.slow
def test_latex_tables_compile_and_fit_the_page(edge_case_report, demo_report, tmp_path, layout):
    files = [*sorted(edge_case_report.directory.glob("**/*.tex")), demo_report.directory / "table.tex"]
    copies = [shutil.copy(path, tmp_path / f"{index}.tex") for index, path in enumerate(files)]
    inputs = "".join(rf"\input{{{path.name}}}\clearpage" for path in copies)
    preamble = rf"\documentclass[{layout}]{{article}}\usepackage{{booktabs,graphicx}}"
    (tmp_path / "paper.tex").write_text(rf"{preamble}\begin{{document}}{inputs}\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    compiled = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert compiled.returncode == 0, compiled.stdout[-2000:]
    assert "Overfull" not in compiled.stdout
    text = " ".join(extract_pdf_text(tmp_path / "paper.pdf").split())
    for expected in ("<b>50%", "&</b>", "=1+1", "$x$", "a|b", "[red]x[/] *y*", "U+65E0", "coco protocol", "n = 2 to 3"):
        assert expected in text


@requires_latex
@pytest.mark.slow
def test_pdf_plots_show_names_verbatim_and_label_the_demo(edge_case_report, demo_report):
    text = extract_pdf_text(edge_case_report.directory / "pictures" / "forest.pdf")
    assert all(name in text for name in SPECIAL_NAMES[:4])
    assert "DEMO" not in text
    plots = list(demo_report.directory.glob("pictures/*.pdf"))
    assert {"forest", "gflops", "latency", "training", "precision_recall", "errors"} <= {path.stem for path in plots}
    assert all("DEMO" in extract_pdf_text(path) for path in plots)
