import shutil
from dataclasses import replace

import numpy as np
import pytest

from scoring_cases import compute_reference_iou, make_detections, make_record, make_split
from skyablate.analysis import bootstrap
from skyablate.analysis.bootstrap import compute_weighted_map50, draw_resamples
from skyablate.analysis.diagnostics import diagnose, group_rare_classes, truncate_summary
from skyablate.analysis.image_comparison import RunMatches, compare_images, find_disagreements
from skyablate.analysis.summary import summarise
from skyablate.config.schema import RasterSettings
from skyablate.data.readers.visdrone import read
from skyablate.metrics.box_table import BoxTable
from skyablate.metrics.error_analysis import ErrorCounts, compute_confusion_matrix, count_errors, partition_detections
from skyablate.metrics.matching import match_detections
from skyablate.metrics.scoring import score
from support import write_visdrone
from synthetic_store import ONE_SCENE, generate_noisy_detections, make_study, write_store


def count_false_negatives(errors):
    return errors.misclassified + errors.mislocated + errors.missed


def make_square_split(images, names=None):
    """Build a split of 400x200 images from lists of (left, top, label), each a 20x20 box."""
    names = names or [f"{index}_0" for index in range(len(images))]
    records = (
        make_record(*[(x, y, 20, 20, label) for x, y, label in rows], size=(400, 200), name=name)
        for name, rows in zip(names, images, strict=True)
    )
    return make_split(*records, is_visdrone=False)


def make_square_detections(rows):
    """Build 20x20 detections from (left, top, label) rows, with scores descending from 0.9 to 0.5."""
    scored_rows = zip(rows, np.linspace(0.9, 0.5, len(rows)), strict=True)
    return make_detections(*[(x, y, 20, 20, label, confidence) for (x, y, label), confidence in scored_rows])


def generate_overlapping_split(rng):
    """Generate overlapping objects, some empty images, and a class so rare that many resamples lack it."""
    image_labels = (rng.choice(3, count, p=[0.6, 0.37, 0.03]) for count in rng.integers(12, size=12))
    images = [np.column_stack([rng.integers(60, size=(len(labels), 2)), labels]) for labels in image_labels]
    split = make_square_split(images)
    return split, generate_noisy_detections(split, 0.7, rng)


def build_tables(split, detections):
    return BoxTable.from_ground_truth(split), BoxTable.from_detections(split, detections)


def partition_squares(split, images, confidence=0):
    return partition_detections(*build_tables(split, list(map(make_square_detections, images))), confidence)


def name_runs(**partitions):
    return {name: RunMatches(0, partition, RasterSettings()) for name, partition in partitions.items()}


def diagnose_store(store, manifest):
    return diagnose(store, manifest, summarise(store, manifest))


@pytest.mark.parametrize("seed", range(3))
def test_weighted_map50_equals_score_of_resampled_split(seed):
    rng = np.random.default_rng(seed)
    split, detections = generate_overlapping_split(rng)
    groups = rng.integers(5, size=len(split.records))
    weights = np.vstack([np.ones(5, int), rng.multinomial(5, [0.2] * 5, 15)])
    table = match_detections(*build_tables(split, detections), [0.5])

    expected = []
    for group_weights in weights:
        indices = np.repeat(np.arange(len(groups)), group_weights[groups])
        resampled = replace(split, records=tuple(split.records[index] for index in indices))
        expected.append(score(resampled, [detections[index] for index in indices])["coco"]["map50"])
    assert compute_weighted_map50(table, groups, weights) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("gt_count", [20, 25, 50, 100])
def test_weighted_map50_rounds_recall_thresholds_like_pycocotools(gt_count):
    objects = [(30 * index, 0, 0) for index in range(gt_count)]
    split = make_square_split([objects])
    detections = [make_square_detections([box for gt in objects for box in (gt, (0, 100, 0))])]
    table = match_detections(*build_tables(split, detections), [0.5])
    expected = score(split, detections, engine="pycocotools")["coco"]["map50"]
    assert compute_weighted_map50(table, np.zeros(1, int), np.ones((1, 1), int)) == pytest.approx([expected], abs=1e-12)


@pytest.mark.parametrize(
    ("sequence_count", "unit", "group_count"), [(10, "sequence", 10), (2, "sequence segment", 10), (30, "image", 30)]
)
@pytest.mark.parametrize("pattern", ["{0:07}_{1:05}_d_{1:07}", "0_1{0:02}_30_0_{1:05}"], ids=["visdrone", "hit_uav"])
def test_draw_resamples_keeps_consecutive_frames_together(pattern, sequence_count, unit, group_count):
    split = make_square_split([[]] * 30, [pattern.format(index % sequence_count, index) for index in range(30)])
    resamples = draw_resamples(split)
    groups = resamples.group_indices
    assert (resamples.unit, len(set(groups))) == (unit, group_count)
    for group in range(group_count):
        assert set(np.diff(np.flatnonzero(groups == group))) <= {sequence_count}
    assert set(resamples.weights.sum(axis=1)) == {group_count}
    assert np.array_equal(resamples.weights, draw_resamples(split).weights)


@pytest.mark.real_data
def test_draw_resamples_finds_sequences_in_visdrone_file_names(real_data):
    split = read("val", str(real_data / "visdrone-sample"))
    resamples = draw_resamples(split)
    assert resamples.unit == "sequence"
    assert resamples.weights.shape[1] < len(split.records)


def test_count_errors_identifies_every_error_type():
    split = make_square_split([[(0, 0, 0), (100, 0, 0), (200, 0, 1), (300, 0, 2)]])
    rows = [(0, 0, 0), (1, 0, 0), (100, 0, 1), (212, 0, 1), (0, 100, 2), (319, 0, 2), (300, 0, 2)]
    partition = partition_squares(split, [rows], confidence=0.55)  # drops the last row, which would have matched
    assert count_errors(partition) == ErrorCounts(
        true_positives=1, duplicate=1, wrong_class=1, location=1, background=2, misclassified=1, mislocated=1, missed=1
    )
    assert compute_confusion_matrix(partition, 3).tolist() == [[1, 1, 0, 0], [0, 0, 0, 1], [0, 0, 0, 1], [1, 1, 2, 0]]


@pytest.mark.parametrize("seed", range(6))
def test_count_errors_matches_definitions_and_error_rates(seed):
    split, detections = generate_overlapping_split(np.random.default_rng(seed))
    metrics = score(split, detections)["coco"]
    partition = partition_detections(*build_tables(split, detections), metrics["confidence"])
    errors, confusion = count_errors(partition), compute_confusion_matrix(partition, 3)
    gt, fp = partition.ground_truth, partition.false_positives

    error_types = []
    for image_index, box, label in zip(fp.image_indices, fp.xywh, fp.labels, strict=True):
        image_gt = gt.select_rows(gt.image_indices == image_index)
        ious = np.array([compute_reference_iou(box, gt_box) for gt_box in image_gt.xywh])
        conditions = [(ious[image_gt.labels == label] >= 0.5).any(), (ious >= 0.5).any(), (ious >= 0.1).any(), True]
        error_types.append(conditions.index(True))
    fp_counts = [errors.duplicate, errors.wrong_class, errors.location, errors.background]
    assert fp_counts == np.bincount(error_types, minlength=4).tolist()

    assert sum(fp_counts) / (sum(fp_counts) + errors.true_positives) == pytest.approx(1 - metrics["precision"])
    assert count_false_negatives(errors) / len(gt) == pytest.approx(metrics["miss_rate"])
    assert confusion.trace() == errors.true_positives
    assert confusion[:-1].sum(axis=1).tolist() == np.bincount(gt.labels, minlength=3).tolist()
    assert confusion[:, :-1].sum() == errors.true_positives + sum(fp_counts)


def test_diagnostics_without_detections_count_every_object_as_missed():
    split = make_square_split([[(0, 0, 0)], []])
    partition = partition_squares(split, [[], []])
    assert (count_errors(partition).missed, compute_confusion_matrix(partition, 3)[0, -1]) == (1, 1)
    assert find_disagreements(split, name_runs(base=partition, variant=partition)) == ()
    table = match_detections(*build_tables(split, [make_detections()] * 2), [0.5])
    map50 = compute_weighted_map50(table, np.arange(2), np.array([[1, 1], [0, 2]]))
    assert map50 == pytest.approx([0, np.nan], nan_ok=True)


def test_group_rare_classes_keeps_the_most_frequent_and_every_count():
    names, groups = group_rare_classes(tuple(map(str, range(1000))), np.array([*range(100, 129), 999, 999, 998]))
    assert names == (*map(str, range(100, 129)), "999", "970 others as one")
    assert groups[[0, 100, 128, 998, 999]].tolist() == [30, 0, 28, 30, 29]
    assert group_rare_classes(("a", "b"), np.array([1]))[0] == ("a", "b")

    partition = partition_squares(make_square_split([[(0, 0, 0), (50, 0, 1), (99, 0, 2)]]), [[(0, 0, 0), (50, 0, 0)]])
    confusion = compute_confusion_matrix(partition.replace_labels(np.array([0, 1, 1])), 2)
    assert confusion.tolist() == [[1, 0, 0], [1, 0, 1], [0, 0, 0]]


def test_find_disagreements_zooms_on_densest_cluster():
    cluster, isolated, spurious = [(330, 175, 0), (355, 175, 0), (380, 175, 0)], (0, 0, 1), (200, 100, 2)
    split = make_square_split([[isolated], [isolated, *cluster], [isolated]])
    baseline = partition_squares(split, [[isolated, spurious], [spurious], [isolated]])
    variant = partition_squares(split, [[isolated, spurious], [isolated, *cluster], [isolated, spurious]])
    first, second = find_disagreements(split, name_runs(base=baseline, variant=variant))

    assert [(item.record.name, item.disagreement_count) for item in (first, second)] == [("1_0", 5), ("2_0", 1)]
    assert first.zoom == (267, 150, 400, 200)
    assert first.rows["base"].false_positives.tolist() == [[200, 100, 220, 120]]
    expected = split.records[1].boxes.tolist()
    assert first.rows["base"].false_negatives.tolist() == first.rows["variant"].true_positives.tolist() == expected


def test_compare_images_zooms_on_the_objects_or_the_center_without_a_disagreement():
    split = make_square_split([[(380, 180, 0)], []])
    comparisons = compare_images(split, name_runs(base=partition_squares(split, [[], []])), [1, 0])
    assert [comparison.zoom for comparison in comparisons] == [(134, 75, 267, 125), (267, 150, 400, 200)]


@pytest.mark.slow
def test_diagnose_pairs_seeds_and_caches_runs(tmp_path, monkeypatch):
    manifest = write_store(
        tmp_path,
        make_study(["base", "variant", "corrupt"]),
        recalls={"base": 0.2, "variant": 0.95},
        overrides=["data.scenes.train=1", "data.scenes.val=6", "scoring.max_detections=30"],
    )
    shutil.rmtree(tmp_path / manifest.rows["base"].runs[0])
    (tmp_path / manifest.rows["corrupt"].runs[1] / "detections.npz").write_bytes(b"truncated")
    summary = summarise(tmp_path, manifest)
    diagnostics = diagnose(tmp_path, manifest, summary)
    metrics, base, variant = summary.rows[1].metrics, diagnostics.rows["base"], diagnostics.rows["variant"]

    assert variant.bootstrap.map50.estimate == pytest.approx(metrics["map50"].mean, abs=1e-12)
    by_seed, difference = metrics["map50"].by_seed, variant.bootstrap.difference
    assert difference.estimate == pytest.approx((by_seed[1] + by_seed[2]) / 2 - summary.baseline.metrics["map50"].mean)
    assert 0 < difference.interval[0] < difference.estimate < difference.interval[1]
    miss_rate = count_false_negatives(variant.errors) / variant.confusion[:-1].sum()
    assert miss_rate == pytest.approx(metrics["miss_rate"].mean)
    assert [row.seed for item in variant.disagreements for row in item.rows.values()] == [1] * 6
    assert (base.bootstrap.difference, base.disagreements) == (None, ())
    assert "detections.npz" in diagnostics.absent["corrupt"]

    monkeypatch.setattr(bootstrap, "compute_weighted_map50", None)
    assert diagnose(tmp_path, manifest, summary).rows["variant"].bootstrap == variant.bootstrap


def test_diagnose_uses_merged_labels_of_row(tmp_path):
    manifest = write_store(tmp_path, make_study({"base": [], "merged": ["classes=vehicles"]}), seed_count=1)
    merged = diagnose_store(tmp_path, manifest).rows["merged"]
    assert (merged.confusion.shape, merged.bootstrap.difference, merged.disagreements) == ((2, 2), None, ())


def test_diagnose_reports_changed_or_missing_data_without_raising(tmp_path):
    root, store = write_visdrone(tmp_path / "data"), tmp_path / "runs"
    manifest = write_store(store, make_study(["base"]), 1, overrides=["data=visdrone", f"data.root={root}"])
    assert list(diagnose_store(store, manifest).rows) == ["base"]

    (root / "VisDrone2019-DET-val" / "annotations" / "val_0.txt").write_text("11,20,30,20,1,4,0,0\n")
    changed = diagnose_store(store, manifest)
    shutil.rmtree(root)
    missing = diagnose_store(store, manifest)
    assert changed.rows == missing.rows == {}
    assert "has changed" in changed.absent["base"]
    assert "cannot be read" in missing.absent["base"]


def test_truncate_summary_keeps_small_study(tmp_path):
    summary = summarise(tmp_path, write_store(tmp_path, make_study(["a", "b"]), overrides=ONE_SCENE))
    assert truncate_summary(summary) == (summary, "")


@pytest.mark.slow
def test_truncate_summary_keeps_baseline_and_top_rows_without_changing_tables(skyablate, tmp_path, monkeypatch):
    monkeypatch.setattr("skyablate.analysis.diagnostics.MAX_ROW_COUNT", 3)
    monkeypatch.setattr("skyablate.analysis.diagnostics.MAX_RUN_COUNT", 6)
    names = [f"row {index}" for index in range(4)]
    results = {name: {"map50": [index / 20 + seed % 2 / 99 for seed in range(3)]} for index, name in enumerate(names)}
    manifest = write_store(tmp_path, make_study(names), results=results, overrides=(*ONE_SCENE, "wandb.mode=disabled"))
    truncated, note = truncate_summary(summarise(tmp_path, manifest))
    assert [row.name for row in truncated.rows] == [names[0], *names[2:]]
    assert {tuple(row.runs) for row in truncated.rows} == {(0, 1)}

    assert skyablate("report", "--store", tmp_path).status == 0
    (page,) = tmp_path.glob("reports/*/report.md")
    assert "the 2 rows with the highest mAP50, out of 4" in note
    assert "the 2 rows with the highest mAP50, out of 4" in page.read_text()
    assert ",row 1,False,coco,map50,,3,3," in page.with_name("table.csv").read_text()
