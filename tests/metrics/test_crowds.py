import json
from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from data.dataset_writers import build_coco_document, write_dataset, write_file
from scoring_cases import BUS, CAR, CLASSES, generate_dense_rows, make_detections, make_record, make_split
from skyablate.data.decoding import decode_image
from skyablate.data.labels import merge_classes
from skyablate.data.scoring_inputs import read_scoring_inputs
from skyablate.metrics.scoring import score
from skyablate.records import EVERY_CLASS, PADDING_GRAY
from skyablate.runs.job import JobFactory
from support import compose_settings


def make_crowd_split(label):
    record = make_record((0, 0, 10, 10, CAR), ignored=[(100, 100, 100, 100)])
    return make_split(replace(record, crowd_labels=np.array([label])), is_visdrone=False)


def write_crowd_files(directory, seed):
    """Write a COCO file with crowds, segmentation areas and unsorted image ids, and a results file."""
    rng, rows = np.random.default_rng(seed), generate_dense_rows(seed)
    document = build_coco_document({f"i{index}": [] for index in range(len(rows))}, classes=CLASSES)
    results = []
    for image_entry, image_id, (ground_truth, regions, detections) in zip(
        document["images"], [7, 3, 40, 5], rows, strict=True
    ):
        image_entry["id"] = image_id
        crowds = [[*region, rng.integers(3)] for region in [*regions, [0, 0, 60, 90]]]
        for is_crowd, (*box, label) in [*((0, row) for row in ground_truth), *((1, row) for row in crowds)]:
            area = box[2] * box[3] * rng.choice([1, 0.6])
            fields = {"id": len(document["annotations"]) + 1, "iscrowd": is_crowd, "area": area}
            document["annotations"].append({"image_id": image_id, "category_id": int(label) + 1, "bbox": box, **fields})
        for *box, label, confidence in detections:
            results.append({"image_id": image_id, "category_id": int(label) + 1, "bbox": box, "score": confidence})
    gt_file = write_file(directory / "truth.json", json.dumps({"info": {}, **document}))
    return gt_file, write_file(directory / "results.json", json.dumps(results))


@pytest.mark.parametrize("seed", range(6))
def test_score_with_crowds_matches_pycocotools(tmp_path, seed):
    gt_file, results_file = write_crowd_files(tmp_path, seed)
    metrics = score(*read_scoring_inputs(gt_file, results_file), confidence=0)["coco"]

    coco = COCO(str(gt_file))
    reference = COCOeval(coco, coco.loadRes(str(results_file)), "bbox")
    for step in (reference.evaluate, reference.accumulate, reference.summarize):
        step()
    keys = ("map50_95", "map50", "map75", "map_small", "map_medium", "map_large")
    actual = [-1 if metrics[key] is None else metrics[key] for key in keys]
    assert actual == pytest.approx(reference.stats[:6], abs=1e-9)
    cells = [cell for cell in reference.evalImgs if cell and cell["aRng"] == reference.params.areaRng[0]]
    true_positives = np.concatenate([cell["dtMatches"][0][~cell["dtIgnore"][0].astype(bool)] > 0 for cell in cells])
    assert metrics["precision"] == pytest.approx(true_positives.mean())


@pytest.mark.parametrize(
    ("crowd", "left", "expected"),
    [(CAR, 150, 1), (EVERY_CLASS, 150, 1), (BUS, 150, 0.5), (CAR, 195, 1), (CAR, 196, 0.5)],
)
def test_score_ignores_detections_half_inside_crowd_of_same_class(crowd, left, expected):
    detections = make_detections((left, 150, 10, 10, CAR, 0.9), (0, 0, 10, 10, CAR, 0.5), (110, 110, 9, 9, CAR, 0.1))
    scores = score(make_crowd_split(crowd), [detections])["coco"]
    assert (scores["map50"], scores["precision"], scores["recall"]) == pytest.approx((expected, expected, 1))


@pytest.mark.parametrize(("crowd", "merged"), [(CAR, [1]), (BUS, []), (EVERY_CLASS, [EVERY_CLASS])])
def test_merge_classes_remaps_crowd_labels(crowd, merged):
    (record,) = merge_classes(make_crowd_split(crowd), {"van": ["van"], "vehicle": ["car"]}).records
    assert (record.crowd_labels.tolist(), len(record.ignored_regions)) == (merged, len(merged))


def test_crowd_regions_are_masked_for_training_but_not_for_scoring(tmp_path):
    boxes = [("car", 8, 8, 16, 16), ("DontCare", 0, 0, 64, 64)]
    root = write_dataset(tmp_path, "voc", {"train": {"a": boxes}, "val": {"b": boxes}})
    job = JobFactory()("row", "study", compose_settings("data=voc", f"data.root='{root}'"))
    masked, original = decode_image(job.train.records[0].image.path), decode_image(root / "JPEGImages/a.jpg")
    assert masked[32:, :60] == pytest.approx(PADDING_GRAY, abs=4)
    for unmasked_region in (np.s_[8:24, 8:24], np.s_[:, 64:]):
        assert masked[unmasked_region] == pytest.approx(original[unmasked_region].astype(int), abs=12)
    assert job.scored.records[0].image.path == root / "JPEGImages/b.jpg"
