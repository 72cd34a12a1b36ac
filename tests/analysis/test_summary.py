import shutil
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from skyablate.analysis.summary import summarise
from skyablate.analysis.summary_types import MATCHED_MISS_RATE
from skyablate.runs.run_directory import RunDirectory
from synthetic_store import DEVICE, ONE_SCENE, make_study, write_store

TWO_ROWS = {"base": {"map50": [0.30, 0.32, 0.31]}, "variant": {"map50": [0.35, 0.372, 0.361]}}
PAPER = {"name": "A paper", "protocol": []}


def get_run(store, manifest, row, seed):
    return RunDirectory(store / manifest.rows[row].runs[seed])


def summarize_results(store, results, seed_count=3, rows=None, study=None, **options):
    study = make_study(rows or list(results), **(study or {}))
    return summarise(store, write_store(store, study, seed_count, results=results, overrides=ONE_SCENE, **options))


def make_claim_fields(**directions):
    return {"paper": PAPER, "claims": [{"text": "Better.", "row": "variant", "against": "base", **directions}]}


def test_summarise_lists_missing_run_and_pairs_remaining_seeds(tmp_path):
    manifest = write_store(tmp_path, make_study(list(TWO_ROWS)), results=TWO_ROWS)
    shutil.rmtree(get_run(tmp_path, manifest, "variant", 2).path)
    base, variant = summarise(tmp_path, manifest).rows

    assert (base.metrics["map50"].mean, base.metrics["map50"].sd) == pytest.approx((0.31, 0.01))
    assert (base.seed_count, variant.seed_count, variant.planned_seed_count) == (3, 2, 3)
    assert [(run.seed, run.state) for run in variant.absent] == [(2, "missing")]
    expected = stats.ttest_rel([0.35, 0.372], [0.30, 0.32]).confidence_interval()
    assert variant.differences["map50"].interval == pytest.approx(tuple(expected))
    assert (base.verdict, variant.verdict) == (None, "better")


def test_summarise_gives_no_verdict_with_one_seed(tmp_path):
    summary = summarize_results(tmp_path, TWO_ROWS, seed_count=1, study=make_claim_fields(up=["map50"], down=["fps"]))
    variant = summary.rows[1]
    assert variant.differences["map50"].estimate == pytest.approx(0.05)
    assert [metric for metric, difference in variant.differences.items() if difference.interval] == ["fps"]
    assert (variant.verdict, variant.metrics["map50"].sd, summary.power_analysis) == (None, None, None)
    assert [metric.outcome for metric in summary.claims[0].metrics] == ["undecided", "confirmed"]


@pytest.mark.slow
def test_summarise_with_one_seed_imports_neither_scipy_stats_nor_torch(tmp_path):
    write_store(tmp_path, make_study(list(TWO_ROWS)), seed_count=1)
    script = (
        "import pathlib, sys; from skyablate.analysis.summary import summarise;"
        "from skyablate.studies.manifest import manifests_in; store = pathlib.Path(sys.argv[1]);"
        "summarise(store, *manifests_in(store)); print({'scipy.stats', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).strip() == "set()"


def test_summarise_distinguishes_absent_run_states(tmp_path):
    results = {"base": {"map50": [0.3, 0.3, 0.3, 0.3, float("nan"), 0.3]}}
    manifest = write_store(tmp_path, make_study(["base", "variant"]), seed_count=6, results=results)
    failed, running, interrupted, truncated, _, empty = (get_run(tmp_path, manifest, "base", seed) for seed in range(6))
    for run in (failed, running, interrupted):
        run.result.unlink()
    failed.failure.write_text("box_loss is NaN at step 3.\n")
    truncated.result.write_text('{"format_version": 1, "map')
    empty.result.write_text('{"format_version": 1}')
    with running.get_lock():
        base, variant = summarise(tmp_path, manifest).rows

    assert [run.state for run in base.absent] == ["failed", "running", "interrupted", *["unreadable"] * 3]
    assert base.absent[0].cause == "box_loss is NaN at step 3."
    assert all(run.run_id in run.cause for run in base.absent[3:])
    assert (base.metrics, variant.differences, variant.verdict, variant.seed_count) == ({}, {}, None, 6)


def test_summarise_keeps_metrics_with_corrupt_config_and_curves(tmp_path):
    manifest = write_store(tmp_path, make_study(["base"]), seed_count=1)
    run = get_run(tmp_path, manifest, "base", 0)
    run.config.write_text("[")
    run.curves.write_text("epoch,lr\n1")
    summary = summarise(tmp_path, manifest)
    assert (summary.baseline.metrics["map50"].mean, summary.baseline.curves) == (run.read_result()["map50"], {})
    assert "settings cannot be read" in summary.warnings[0]


def test_summarise_separates_class_ap_curves_and_official_metrics(tmp_path):
    values = {"classes": ("car", "bus"), "ap50_per_class": [[0.2, None], [0.4, None]], "visdrone": {"map50": 0.5}}
    summary = summarize_results(tmp_path, {"base": {**values, "map50": [0.2, 0.4], "map_large": None}}, seed_count=2)
    (row,) = summary.rows
    assert summary.classes == ("car", "bus")
    assert {name: sample.by_seed for name, sample in row.ap50_by_class.items()} == {"car": {0: 0.2, 1: 0.4}}
    assert (row.official_metrics["map50"].mean, row.metrics["map50"].mean) == pytest.approx((0.5, 0.3))
    assert "map_large" not in row.metrics
    assert row.curves["map50"].epochs[-1] == len(row.curves["box_loss"].epochs) > len(row.curves["map50"].epochs)
    assert row.curves["map50"].values[-1] == pytest.approx(0.3)
    assert (summary.conditions.max_detections, summary.conditions.devices) == ((500,), (DEVICE,))


def test_summarise_marks_duplicate_of_baseline(tmp_path):
    summary = summarize_results(tmp_path, {}, rows={"duplicate": ["neck=pan"], "base": []}, study={"baseline": "base"})
    assert [(row.duplicate_of, row.verdict) for row in summary.rows] == [("base", None), (None, None)]


def test_summarise_skips_tests_across_different_data(tmp_path):
    results = {**TWO_ROWS, "other_split": {"map50": [0.9, 0.91, 0.93], "inputs": {"scored": "other"}}}
    _, *rows = summarize_results(tmp_path, results).rows
    assert [(row.has_different_data, row.verdict) for row in rows] == [(False, "better"), (True, None)]


@pytest.mark.parametrize(
    ("directions", "outcomes", "outcome"),
    [
        ({"up": ["map50", "gflops"], "down": ["fps"]}, ["confirmed"] * 3, "confirmed"),
        ({"up": ["map50"], "down": ["miss_rate"]}, ["confirmed", "undecided"], "undecided"),
        ({"down": ["map50", "miss_rate"]}, ["contradicted", "undecided"], "contradicted"),
        ({"down": ["parameters"]}, ["contradicted"], "contradicted"),
    ],
)
def test_claim_is_contradicted_if_any_metric_is_contradicted(tmp_path, directions, outcomes, outcome):
    shared = {"parameters": 1000}
    results = {
        "base": {**TWO_ROWS["base"], **shared, MATCHED_MISS_RATE: [0.5, 0.52, 0.51]},
        "variant": {**TWO_ROWS["variant"], **shared, MATCHED_MISS_RATE: [0.51, 0.49, 0.5]},
    }
    (claim,) = summarize_results(tmp_path, results, study=make_claim_fields(**directions)).claims
    assert ([metric.outcome for metric in claim.metrics], claim.outcome) == (outcomes, outcome)


def test_claim_correction_excludes_deterministic_metrics(tmp_path):
    study = make_claim_fields(up=["map50", "recall", "f1", "gflops"])
    (claim,) = summarize_results(tmp_path, TWO_ROWS, study=study).claims
    expected = stats.ttest_rel(TWO_ROWS["variant"]["map50"], TWO_ROWS["base"]["map50"])
    assert claim.metrics[0].difference.interval == pytest.approx(tuple(expected.confidence_interval(1 - 0.05 / 3)))


@pytest.mark.parametrize(
    ("options", "outcome", "comparable"),
    [
        ({}, "confirmed", True),
        ({"departures": ["epochs=2", "20 train images, not 6,471"]}, "confirmed", False),
        ({"departures": ["epochs=2", "scale=n, not s"]}, "observed as claimed", False),
        ({"departures": ["epochs=2", "other budget settings"]}, "observed as claimed", False),
        ({"demo": True}, "undecided", False),
    ],
)
def test_claim_on_gflops_is_decided_with_one_seed_except_in_demo(tmp_path, options, outcome, comparable):
    summary = summarize_results(tmp_path, TWO_ROWS, seed_count=1, study=make_claim_fields(up=["gflops"]), **options)
    assert (summary.claims[0].outcome, summary.comparable) == (outcome, comparable)
    assert ("epochs=2" in (summary.claims[0].qualification or "")) == ("departures" in options)


def analyze_grid(store, values, rows=None):
    """Return the factorial analysis of mAP50 `values`, shape (necks, attentions, seeds)."""
    cells = [(neck, attention) for neck in ("pan", "aff") for attention in ("none", "se", "cbam")]
    rows = rows or {f"{neck} {attention}": [f"neck={neck}", f"attention={attention}"] for neck, attention in cells}
    results = {name: {"map50": row} for name, row in zip(rows, values.reshape(len(rows), -1).tolist(), strict=True)}
    return summarize_results(store, results, values.shape[-1], rows).factorial


@pytest.mark.slow
def test_factorial_matches_randomized_block_anova(tmp_path):
    values = np.random.default_rng(0).normal(0.3, 0.01, (2, 3, 3)) + np.array([0, 0.04, 0.09])
    values[1] += 0.05
    factorial = analyze_grid(tmp_path, values)

    cells, grand_mean = values.mean(axis=2), values.mean()
    necks, attentions = cells.mean(axis=1) - grand_mean, cells.mean(axis=0) - grand_mean
    joint = cells - grand_mean - necks[:, None] - attentions
    variance = ((values - cells[..., None] - values.mean(axis=(0, 1)) + grand_mean) ** 2).sum() / 10
    squares = [(9 * necks @ necks, 1), (6 * attentions @ attentions, 2), (3 * (joint**2).sum(), 2)]
    terms = [*factorial.factors, *factorial.interactions]
    for term, (total, df) in zip(terms, squares, strict=True):
        f = total / df / variance
        assert term.test.f == pytest.approx(f)
        assert term.test.p >= stats.f.sf(f, df, 10) * (1 - 1e-9)
    assert [term.test.is_significant for term in terms] == [True, False, False]


def test_factorial_with_one_seed_has_effects_but_no_f_tests(tmp_path):
    attention = ["attention=se", "placement=two_stages"]
    rows = {"base": [], "neck": ["neck=aff"], "attention": attention, "both": ["neck=aff", *attention]}
    factorial = analyze_grid(tmp_path, np.array([[0.30], [0.32], [0.31], [0.37]]), rows)
    neck, attention = factorial.factors
    assert neck.effects == pytest.approx({"pan": 0, "aff": 0.04})
    assert (attention.name, list(attention.means.values())) == ("attention + placement", pytest.approx([0.31, 0.34]))
    assert factorial.interactions[0].effects["aff", "se + two_stages"] == pytest.approx(0.04)
    assert (neck.test, factorial.interactions[0].test) == (None, None)


def test_factorial_is_none_for_incomplete_design(tmp_path):
    rows = {"base": [], "neck": ["neck=aff"], "attention": ["attention=se"]}
    assert analyze_grid(tmp_path, np.array([[0.30], [0.32], [0.31]]), rows) is None


@pytest.mark.slow
def test_factorial_counts_duplicate_cells_once(tmp_path):
    rows = {
        f"{attention} {placement}": [f"attention={attention}", f"placement={placement}"]
        for attention in ("none", "se")
        for placement in ("two_stages", "neck_outputs")
    }
    factorial = analyze_grid(tmp_path, np.random.default_rng(0).normal(0.3, 0.01, (4, 3)), rows)
    assert factorial.interactions[0].test.degrees_of_freedom[0] == 1
    assert 2 <= factorial.interactions[0].test.degrees_of_freedom[1] <= 4
