"""Study rows that are another tool's detections."""

import csv
import json
import shutil
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import yaml

from skyablate.analysis.comparison import find_confounder
from skyablate.analysis.diagnostics import diagnose
from skyablate.analysis.significance import compare_unpaired
from skyablate.analysis.summary import summarise
from skyablate.analysis.summary_types import MetricSample
from skyablate.data.detection_files import save_detections, write_visdrone_detections
from skyablate.data.readers import visdrone
from skyablate.errors import SkyablateError
from skyablate.records import Detections
from skyablate.studies.manifest import manifests_in
from skyablate.studies.measurements import select_split
from skyablate.studies.study import Study
from support import write_visdrone
from synthetic_store import generate_noisy_detections, make_study, write_store

DATA = ("data=visdrone", "data.root=VisDrone")


pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = write_visdrone(tmp_path / "VisDrone", train=1, val=11)
    for kind in ("images", "annotations"):
        (root / "VisDrone2019-DET-test-dev" / kind).mkdir(parents=True)
        for path in sorted((root / "VisDrone2019-DET-val" / kind).iterdir())[6:]:
            path.rename(root / "VisDrone2019-DET-test-dev" / kind / path.name.replace("val", "test"))


def write_results(name, split_name="val", recall=0.6, seed=0, min_score=0, classes=visdrone.CLASSES):
    """Write COCO results to `study/<name>`, with 0-based ids into `classes`, and return the detections."""
    split = visdrone.read(split_name, "VisDrone")
    detections = generate_noisy_detections(split, recall, np.random.default_rng(seed))
    detections[0].scores[-1] = 0.002
    results = [
        {
            "image_id": record.name,
            "category_id": classes.index(split.classes[label]),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": score,
        }
        for record, image in zip(split.records, detections, strict=True)
        for (x1, y1, x2, y2), score, label in zip(image.boxes.tolist(), image.scores, image.labels, strict=True)
        if score >= min_score
    ]
    Path("study").mkdir(exist_ok=True)
    Path("study", name).write_text(json.dumps(results))
    return detections


@pytest.fixture
def run_study(skyablate):
    def run_rows(*rows, arguments=()):
        named_rows = [{"name": name, "first_class": 0, **row} for name, row in zip("ABCD", rows, strict=False)]
        Path("study/tools.yaml").write_text(yaml.safe_dump({"rows": named_rows}))
        return skyablate("study", "study/tools.yaml", *DATA, *arguments)

    return run_rows


def read_summary(store="runs", split="val"):
    (manifest,) = select_split(Path(store), manifests_in(Path(store)), split)
    return summarise(Path(store), manifest)


def test_external_row_has_the_scores_of_the_score_command_in_every_format(skyablate, run_study):
    split, detections = visdrone.read("val", "VisDrone"), write_results("a.json")
    write_visdrone_detections(Path("study/txt"), split, detections)
    reversed_classes = visdrone.CLASSES[::-1]
    write_results("reversed.json", classes=reversed_classes)
    reversed_detections = [Detections(image.boxes, image.scores, 9 - image.labels) for image in detections]
    save_detections(Path("study/a.npz"), replace(split, classes=reversed_classes), reversed_detections)
    rows = [{"detections": name} for name in ("a.json", "txt", "a.npz")]
    result = run_study(*rows, {"detections": "reversed.json", "classes": list(reversed_classes)})
    assert result.status == 0, result.err
    expected = json.loads(skyablate("score", "VisDrone", "study/a.json", "--first-class", 0, "--json").out)
    assert expected["coco"]["map50"] > 0.1
    for row in read_summary().rows:
        for metric in ("map50", "map50_95", "miss_rate"):
            assert row.metrics[metric].mean == pytest.approx(expected["coco"][metric], abs=1e-9), row.name
        assert row.official_metrics["map50"].mean == pytest.approx(expected["visdrone"]["map50"], abs=1e-9)


def test_external_row_on_test_uses_the_test_file_and_the_threshold_of_val(skyablate, run_study):
    write_results("val.json", recall=1)
    write_results("test.json", "test", recall=0.4, seed=1)
    assert run_study({"detections": {"val": "val.json", "test": "test.json"}}, arguments=["split=test"]).status == 0
    (val,), (test,) = (read_summary(split=split).rows for split in ("val", "test"))
    threshold = val.metrics["confidence"].mean
    arguments = ("--split", "test", "--first-class", 0, "--confidence", threshold, "--json")
    expected = json.loads(skyablate("score", "VisDrone", "study/test.json", *arguments).out)["coco"]
    for metric in ("map50", "recall", "confidence"):
        assert test.metrics[metric].mean == expected[metric]
    assert test.metrics["map50"].mean < val.metrics["map50"].mean


def test_external_row_without_a_test_file_has_no_test_scores(skyablate, run_study, monkeypatch):
    monkeypatch.setattr("skyablate.cli.report._write_reports", lambda *_: "")
    write_results("val.json")
    assert "no file for the test split" in run_study({"detections": "val.json"}, arguments=["split=test"]).err
    assert run_study({"detections": "val.json"}).status == 0
    result = skyablate("report", "--split", "test")
    assert (result.status, "no file for the test split" in result.err) == (1, True)
    assert read_summary(split="test").rows[0].metrics == {}


def test_external_row_follows_a_changed_file_and_survives_a_moved_file_and_store(skyablate, run_study, monkeypatch):
    monkeypatch.setattr("skyablate.cli.report._write_reports", lambda *_: "")
    write_results("a.json", recall=0.3)
    run_study({"detections": "a.json"})
    first_score = read_summary().rows[0].metrics["map50"].mean
    assert "Scored" not in run_study({"detections": "a.json"}).err
    write_results("a.json", recall=1)
    assert "Scored" in skyablate("report").err
    assert (second_score := read_summary().rows[0].metrics["map50"].mean) > first_score
    Path("study/a.json").unlink()
    shutil.move("runs", "moved")
    assert run_study({"detections": "a.json"}, arguments=["store=moved"]).status == 0
    assert read_summary("moved").rows[0].metrics["map50"].mean == second_score
    assert "do not exist" in run_study({"detections": "typo.json"}, arguments=["store=moved"]).err


def test_external_row_is_listed_but_is_no_model(skyablate, run_study):
    write_results("a.json")
    assert "A (external)" in run_study({"detections": "a.json"}, arguments=["--dry-run"]).out
    assert not Path("runs").exists()
    run_study({"detections": "a.json"})
    (listed,) = json.loads(skyablate("runs", "--json").out)
    assert (listed["state"], listed["label"]) == ("external", "A, a.json")
    assert "has detections but no model" in skyablate("eval", listed["id"]).err
    assert "there is no best run" in skyablate("eval", "best").err


def test_external_row_rejects_one_file_as_two_seeds_and_ambiguous_classes(run_study):
    write_results("a.json")
    write_results("copy.json")
    assert "has the same content" in run_study({"detections": ["a.json", "copy.json"]}).err
    assert "are ambiguous" in run_study({"detections": "a.json"}, arguments=["classes=vehicles"]).err
    row = {"detections": "a.json", "classes": list(visdrone.CLASSES)}
    assert run_study(row, arguments=["classes=vehicles"]).status == 0
    assert read_summary().rows[0].metrics["map50"].mean > 0.1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"detections": "a.json", "overrides": ["neck=aff"]}, "takes no `overrides`"),
        ({"gflops": 3}, "only to a row with `detections`"),
        ({"detections": []}, "a path is empty"),
        ({"detections": {"test": "a.json"}}, "'val' is missing"),
        ({"detections": {"val": "a", "tset": "b"}}, "'tset' is not one of"),
        ({"detections": {"val": ["a", "b"], "test": "c"}}, "the same number of paths"),
    ],
)
def test_study_rejects_an_invalid_external_row(row, message):
    with pytest.raises(SkyablateError, match=message):
        Study.from_dict({"name": "s", "rows": [{"name": "A", **row}]})


@pytest.mark.parametrize("baseline", ["A", "base"])
def test_summarise_tests_an_external_row_unpaired_and_corrects_for_all_rows(run_study, baseline):
    for seed in range(3):
        write_results(f"{seed}.json", recall=1, seed=seed)
    run_study({"detections": ["0.json", "1.json", "2.json"]})
    (external,) = manifests_in(Path("runs"))
    results = {"base": {"map50": [0.1, 0.15, 0.2]}, "variant": {"map50": [0.12, 0.16, 0.23]}}
    trained = write_store(Path("runs"), make_study(["base", "variant"]), results=results, overrides=DATA)
    study = trained.study.model_copy(update={"rows": [*trained.study.rows, *external.study.rows], "baseline": baseline})
    summary = summarise(Path("runs"), trained.model_copy(update={"study": study, "rows": trained.rows | external.rows}))
    base, variant, tool = summary.rows
    row, against = (base, tool) if baseline == "A" else (tool, base)
    samples = (list(member.metrics["map50"].by_seed.values()) for member in (row, against))
    expected, difference = scipy.stats.ttest_ind(*samples, equal_var=False), row.differences["map50"]
    assert difference.p == pytest.approx(2 * expected.pvalue)
    assert difference.interval == pytest.approx(tuple(expected.confidence_interval(0.975)))
    assert (difference.pair_count, row.verdict) == (0, "worse" if baseline == "A" else "better")
    if baseline == "base":
        paired = scipy.stats.ttest_rel(results["variant"]["map50"], results["base"]["map50"])
        assert variant.differences["map50"].p == pytest.approx(2 * paired.pvalue)


def test_find_confounder_rejects_a_cut_file_unless_it_is_top_k_or_the_other_has_the_same_cut(run_study):
    for seed, floor in enumerate([0, 0.25, 0.25, 0.25]):
        write_results(f"{seed}.json", seed=seed, min_score=floor)
        results = json.loads(Path(f"study/{seed}.json").read_text())
        results[0]["score"] = max(floor, 0.002)
        if seed == 3:
            by_image = (list(group) for _, group in groupby(results, lambda result: result["image_id"]))
            results = [result for image_results in by_image for result in (image_results * 100)[:100]]
        Path(f"study/{seed}.json").write_text(json.dumps(results))
    assert run_study(*({"detections": f"{seed}.json"} for seed in range(4))).status == 0
    uncut, cut, same_cut, top_k = read_summary().rows
    for pair in ((cut, uncut), (uncut, cut)):
        assert "“B” end at confidence 0.25" in find_confounder(*pair)
    assert (find_confounder(cut, same_cut), find_confounder(top_k, uncut)) == (None, None)


def test_external_row_rejects_class_ids_in_another_order(run_study):
    shutil.rmtree("VisDrone")
    write_visdrone(Path("VisDrone"), train=1, val=20)
    write_results("a.json", recall=1, classes=visdrone.CLASSES[::-1])
    result = run_study({"detections": "a.json"})
    assert (result.status, "lie on objects of another class" in result.err) == (2, True)


def test_compare_unpaired_gives_no_interval_for_one_file():
    difference = compare_unpaired(MetricSample({0: 0.5}, 0.5, None), MetricSample({0: 0.2, 1: 0.4}, 0.3, 0.14), 1)
    assert (difference.estimate, difference.interval) == (pytest.approx(0.2), None)


def test_compare_unpaired_keeps_its_level_if_the_row_with_fewer_seeds_is_noisier():
    rng = np.random.default_rng(0)

    def draw_sample(seed_count, sd):
        values = rng.normal(0, sd, seed_count)
        return MetricSample(dict(enumerate(values)), values.mean(), values.std(ddof=1))

    assert np.mean([compare_unpaired(draw_sample(2, 3), draw_sample(10, 1), 1).p < 0.05 for _ in range(1000)]) < 0.05


def test_report_marks_an_external_row_its_given_cost_and_a_cut_file_in_every_format(run_study):
    write_results("a.json")
    write_results("cut.json", min_score=0.25, seed=1)
    write_results("other.json", seed=2)
    result = run_study(
        {"detections": "a.json", "gflops": 108}, {"detections": ["cut.json", "other.json"]}, arguments=["--report"]
    )
    assert result.status == 0, result.err
    (directory,) = Path("runs/reports").glob("tools-*")
    texts = [(directory / name).read_text("utf-8") for name in ("report.md", "report.html", "table.tex")]
    for text in (" ".join(text.replace("&#39;", "'").replace("`", "'").split()) for text in (result.out, *texts)):
        assert "(given)" in text
        assert "'B (external)' has no detection below confidence 0.2" in text
        assert "'A (external)' has no detection" not in text
    assert list(directory.glob("pictures/side_by_side*"))
    with (directory / "table.csv").open(encoding="utf-8-sig") as file:
        assert {(line["row"], line["external"]) for line in csv.DictReader(file)} == {("A", "True"), ("B", "True")}
    (manifest,), summary = manifests_in(Path("runs")), read_summary()
    difference = diagnose(Path("runs"), manifest, summary).rows["B"].bootstrap.difference
    assert difference.estimate == pytest.approx(summary.rows[1].differences["map50"].estimate)
