"""Rows and claims that must get no plain verdict, and what the table says about them."""

import copy
import json
import shutil

import pytest

from skyablate.analysis.claims import NOT_TIMED_NOTE, TRADE_OFF_NOTE, UNREACHED_NOTE
from skyablate.analysis.summary import summarise
from skyablate.analysis.summary_types import MATCHED_MISS_RATE
from skyablate.report import overview
from skyablate.report.tables.results import build_class_table, build_main_tables
from skyablate.runs.run_directory import RunDirectory
from skyablate.studies.study import Claim, Paper
from skyablate.studies.timing import get_timing_path
from skyablate.utils.files import hash_file, write_text
from synthetic_store import ONE_SCENE, make_study, write_store, write_timing

MAP50 = {"base": [0.259, 0.27, 0.25], "variant": [0.377, 0.389, 0.366]}


class Table:
    """A store in which `variant` is clearly above `base`, with methods that edit its results and its study."""

    def __init__(self, store):
        results = {name: {"map50": values} for name, values in MAP50.items()}
        self.store = store
        self.manifest = write_store(store, make_study(list(MAP50)), results=results, overrides=ONE_SCENE)

    def get_runs(self, row):
        return [RunDirectory(self.store / run_id) for run_id in self.manifest.rows[row].runs.values()]

    def update_results(self, row, **values):
        """Set keys of the row's results. A list has one value per seed."""
        for seed, run in enumerate(self.get_runs(row)):
            updates = {key: value[seed] if isinstance(value, list) else value for key, value in values.items()}
            run.write_result(run.read_result() | updates)

    def set_precisions(self, row, *precisions):
        self.update_results(row, provenance=[[{"precision": precision, "code": {}}] for precision in precisions])

    def summarize(self, *, row="variant", against="base", split=None, paper=None, departures=(), **directions):
        claim = Claim(text="Claimed.", row=row, against=against, **(directions or {"up": ["map50"]}))
        study = self.manifest.study.model_copy(update={"claims": [claim], "paper": paper})
        manifest = self.manifest.model_copy(update={"study": study, "departures": list(departures)})
        return summarise(self.store, manifest, split)


@pytest.fixture(scope="module")
def original_table(tmp_path_factory):
    return Table(tmp_path_factory.mktemp("table"))


@pytest.fixture
def table(original_table, tmp_path):
    copied_table = copy.deepcopy(original_table)
    copied_table.store = shutil.copytree(original_table.store, tmp_path / "store")
    return copied_table


def read_column(summary, heading):
    columns = build_main_tables(summary)[0].columns
    return next(([str(cell) for cell in column.cells] for column in columns if column.heading == heading), None)


def assert_withheld(summary, reason):
    variant = summary.rows[1]
    assert (variant.verdict, variant.differences["map50"].interval) == (None, None)
    assert variant.differences["map50"].estimate > 0.1
    assert summary.claims[0].outcome == "undecided"
    assert reason in " ".join(build_main_tables(summary)[0].notes)
    assert reason in " ".join(statement.text for statement in overview.iter_highlights(summary))


@pytest.mark.parametrize("row", list(MAP50))
def test_verdict_is_withheld_if_a_seed_diverged(table, row):
    run = table.get_runs(row)[2]
    run.result.unlink()
    assert table.summarize().rows[1].verdict == "better"  # an interrupted run biases nothing
    run.failure.write_text("the box loss became nan at step 3 (epoch 1).")
    assert_withheld(table.summarize(), f"a seed of “{row}” failed")
    assert table.summarize(up=["gflops"]).claims[0].outcome == "confirmed"


@pytest.mark.parametrize(
    ("precisions", "reason", "cell"),
    [
        (["bf16"] * 3, "trained in bf16 and “base” in float32", "bf16"),
        (["float32", "bf16", "bf16"], "mixes runs", "float32/bf16"),
    ],
)
def test_verdict_is_withheld_across_precisions(table, precisions, reason, cell):
    table.set_precisions("variant", *precisions)
    summary = table.summarize()
    assert_withheld(summary, reason)
    assert read_column(summary, "Trained in") == ["float32", cell]


def test_verdict_is_given_if_the_rows_state_their_precision_and_weights(table):
    table.set_precisions("variant", *["bf16"] * 3)
    table.update_results("variant", loaded_fraction=1.0)
    table.manifest.study.rows[1].overrides.extend(["precision=bf16", "weights=coco.pt"])
    assert table.summarize().rows[1].verdict == "better"


def test_verdict_is_withheld_if_the_loaded_fractions_differ(table):
    table.update_results("base", loaded_fraction=1.0)
    # As release 0.3.1 stored it. The head does not count.
    transfer = {"loaded": {"backbone": 50, "neck": 35, "head": 0}, "fresh": {"backbone": 10, "neck": 5, "head": 40}}
    table.update_results("variant", transfer=transfer)
    summary = table.summarize()
    assert_withheld(summary, "filled 85%")
    assert read_column(summary, "Loaded") == ["100%", "85%"]

    table.update_results("variant", loaded_fraction=0.99)
    assert table.summarize().rows[1].verdict == "better"


def test_anchor_policy_is_in_the_caption_or_in_a_column(table):
    for row in MAP50:
        table.update_results(row, anchors={"policy": "fit", "fitted": True})
    summary = table.summarize()
    assert "Anchors: fitted (anchors=fit)." in overview.format_conditions(summary)
    assert read_column(summary, "Anchors") is None

    table.update_results("variant", anchors={"policy": "fit", "fitted": False})
    assert read_column(table.summarize(), "Anchors") == ["fitted (anchors=fit)", "not fitted (anchors=fit)"]


def test_anchor_policy_is_shown_for_runs_that_did_not_record_it(table):
    for run in (run for row in MAP50 for run in table.get_runs(row)):
        run.write_settings(run.read_settings().model_copy(update={"anchors": "coverage"}))
    assert "row by row (anchors=coverage)" in overview.format_conditions(table.summarize())


def test_overview_states_what_the_split_shares_with_train(table):
    assert "train" not in overview.format_conclusion(table.summarize())
    table.update_results("base", shared_with_train={"images": 2, "sequences": 3, "sequence_images": 1})
    summary = table.summarize()
    assert "2 images shared with the scored split were left out" in overview.format_conditions(summary)
    assert "shares 3 sequences with train" in overview.format_conclusion(summary)


@pytest.mark.parametrize(
    "directions", [{"down": ["false_detection_rate", "miss_rate"]}, {"up": ["precision", "recall"]}]
)
def test_claim_on_error_rates_is_judged_at_the_common_false_rate(table, directions):
    # At its own best F1, the better detector accepts more false detections.
    for row, false_rates, misses in [
        ("base", [0.3, 0.31, 0.3], [0.7, 0.71, 0.69]),
        ("variant", [0.4, 0.41, 0.401], [0.55, 0.562, 0.541]),
    ]:
        precisions = [1 - rate for rate in false_rates]
        table.update_results(row, false_detection_rate=false_rates, precision=precisions, **{MATCHED_MISS_RATE: misses})
    assert table.summarize(**directions).claims[0].outcome == "confirmed"
    assert table.summarize(row="base", against="variant", **directions).claims[0].outcome == "contradicted"
    trade_off = table.summarize(up=["false_detection_rate"], down=["miss_rate"]).claims[0]
    assert (trade_off.outcome, trade_off.metrics[0].note) == ("undecided", TRADE_OFF_NOTE)

    table.update_results("variant", common_false_rate=0.8)
    assert table.summarize(**directions).claims[0].outcome == "undecided"

    table.update_results("variant", common_false_rate=0.5, **{MATCHED_MISS_RATE: 1.0})
    (claim,) = table.summarize(**directions).claims
    assert (claim.outcome, claim.metrics[0].note) == ("undecided", UNREACHED_NOTE)


@pytest.mark.parametrize(
    ("directions", "plain_outcome", "observation"),
    [
        ({"up": ["map50"]}, "confirmed", "observed as claimed"),
        ({"down": ["map50"]}, "contradicted", "observed opposite"),
        ({"up": ["map50"], "down": ["gflops"]}, "contradicted", "observed opposite"),
    ],
)
def test_claim_on_accuracy_is_only_observed_off_the_protocol(table, directions, plain_outcome, observation):
    paper = Paper(name="P", protocol=[])
    assert table.summarize(**directions).claims[0].outcome == plain_outcome
    assert table.summarize(paper=paper, **directions).claims[0].outcome == plain_outcome
    assert table.summarize(paper=paper, departures=["epochs=5, not 200"], **directions).claims[0].outcome == observation


def test_fps_comes_only_from_the_joint_timing(table):
    table.update_results("base", fps=[10, 10.1, 10.2])
    table.update_results("variant", fps=[50, 50.2, 50.1])
    write_timing(table.store, table.manifest, {"base": [20, 22, 21, 21], "variant": [10, 12.1, 10.9, 11]})
    summary = table.summarize(up=["fps"])
    assert read_column(summary, "FPS") == ["21.0 ± 0.8", "11.0 ± 0.9"]
    assert (summary.claims[0].outcome, summary.rows[1].differences["fps"].pair_count) == ("contradicted", 4)

    get_timing_path(table.store, table.manifest).unlink()
    summary = table.summarize(up=["fps"])
    assert read_column(summary, "FPS") is None
    assert (summary.claims[0].outcome, summary.claims[0].metrics[0].note) == ("undecided", NOT_TIMED_NOTE)


def test_summarise_reads_the_scores_and_deviations_of_another_split(table):
    for row, other_row in zip(MAP50, reversed(MAP50), strict=True):
        for run, map50 in zip(table.get_runs(row)[:2], MAP50[other_row], strict=False):
            values = {"split": "test", "map50": map50, "images": {"test": 7}, "excluded_images": 1}
            scores = {"result_digest": hash_file(run.result), "values": values}
            write_text(run.path / "splits" / "test" / "scores.json", json.dumps(scores))
            shutil.copy(run.detections, run.path / "splits" / "test")
    paper = Paper(name="P", protocol=[], images={"val": 5, "test": 7})
    summary = table.summarize(split="test", paper=paper, departures=["1 val images, not 5", "split=val, not test"])
    assert (summary.rows[1].verdict, summary.claims[0].outcome, summary.comparable) == ("worse", "contradicted", True)
    assert [run.cause for run in summary.baseline.absent] == ["The run has not been scored on test."]
    caption = overview.format_conditions(summary)
    for expected in (
        "split test (7 images)",
        "at thresholds chosen on val",
        "2 seeds a row, of 3 planned",
        "1 image shared with train",
    ):
        assert expected in caption
    assert table.summarize(split="test", paper=paper).departures == ("split=test, not val",)


def test_class_table_is_limited_at_1000_classes(table):
    classes = tuple(f"c{index}" for index in range(1000))
    for row in MAP50:
        table.update_results(row, classes=classes, ap50_per_class=(0.5,) * 1000)
    class_table = build_class_table(table.summarize())
    assert len(class_table.columns) == 101
    assert "first 100 of 1,000 classes" in class_table.notes[-1]


def test_summarise_gives_no_verdict_if_the_weights_filled_only_one_head(table):
    loaded = {"backbone": 50, "neck": 40, "head": 10}
    for row in MAP50:
        anchors = {"policy": "auto", "fitted": False, "inherited": True}
        table.update_results(row, transfer={"loaded": loaded, "fresh": {}}, anchors=anchors)
    summary = table.summarize()
    assert summary.rows[1].verdict == "better"
    assert "Anchors: from the weights (anchors=auto)." in overview.format_conditions(summary)

    table.update_results("variant", transfer={"loaded": loaded, "fresh": {"head": 5}})
    variant = table.summarize().rows[1]
    assert (variant.verdict, "whole head of “base”" in variant.differences["map50"].note) == (None, True)
