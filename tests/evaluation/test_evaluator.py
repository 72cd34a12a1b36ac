import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from skyablate.data.detection_files import read_detections
from skyablate.data.readers import visdrone
from skyablate.evaluation.evaluator import evaluate_backend, set_class_mapping
from skyablate.inference.backends.base import InferenceBackend
from skyablate.inference.backends.torch import TorchBackend, load_detector
from skyablate.inference.loading import resolve_for_evaluation
from skyablate.inference.model_card import get_val_split
from skyablate.records import Split
from skyablate.runs.job import read_split
from skyablate.runs.run_directory import RunDirectory
from skyablate.utils.progress import Reporter
from support import build_test_detector, calibrate_batch_norms, compose_settings


def write_split(directory, images):
    """Write and read a VisDrone split. `images` are pairs of an array and the xywh boxes of its cars."""
    for subdirectory in ("images", "annotations"):
        (directory / subdirectory).mkdir()
    for index, (pixels, boxes) in enumerate(images):
        Image.fromarray(pixels).save(directory / "images" / f"{index}.png")
        rows = "".join(f"{x},{y},{width},{height},1,4,0,0\n" for x, y, width, height in boxes)
        (directory / "annotations" / f"{index}.txt").write_text(rows)
    return visdrone.read_split_directory(directory, "val")


class FixedBoxBackend(InferenceBackend):
    """Outputs `boxes`, in input pixels, as cars. The post-processing is the real one."""

    def __init__(self, settings, boxes):
        super().__init__(32, settings.scoring)
        self.boxes = np.array(boxes, np.float32)

    def to_input(self, batch):
        return batch

    def forward(self, inputs):
        scores = np.zeros((len(self.boxes), 10), np.float32)
        scores[:, 3] = np.linspace(0.9, 0.5, len(self.boxes))
        return self.boxes[None], scores[None]


def test_evaluate_backend_counts_450_objects_in_one_image(tmp_path):
    boxes = [(40 * column + 4, 40 * row + 4, 20, 20) for row in range(15) for column in range(30)]
    split = write_split(tmp_path, [(np.zeros((600, 1280, 3), np.uint8), boxes)])
    # At 640 the image is halved to 300 rows and padded to 320.
    predicted_boxes = [(x / 2, y / 2 + 10, x / 2 + 10, y / 2 + 20) for x, y, _, _ in boxes]
    settings = compose_settings("budget=paper")
    scores, _ = evaluate_backend(FixedBoxBackend(settings, predicted_boxes), split, settings, Reporter())
    assert (scores["map50_95"], scores["miss_rate"]) == (pytest.approx(1), 0)
    assert scores["visdrone"]["map50_95"] == pytest.approx(1)


def test_evaluate_backend_counts_an_object_of_4x6_pixels(tmp_path):
    split = write_split(tmp_path, [(np.zeros((1500, 2000, 3), np.uint8), [(100, 100, 4, 6), (500, 500, 100, 100)])])
    settings = compose_settings("budget=paper")
    large, tiny = (160, 160, 192, 192), (32, 32, 33.28, 33.92)
    partial, complete = FixedBoxBackend(settings, [large]), FixedBoxBackend(settings, [large, tiny])
    assert evaluate_backend(partial, split, settings, Reporter()).scores["recall"] == 0.5
    assert evaluate_backend(complete, split, settings, Reporter()).scores["map_small"] > 0.99


@pytest.mark.slow
def test_evaluate_backend_is_independent_of_batch_size(tmp_path):
    rng = np.random.default_rng(0)
    shapes = [(96, 128), (128, 50), (90, 128), (128, 128), (40, 128)]
    split = write_split(
        tmp_path, [(rng.integers(255, size=(*shape, 3), dtype=np.uint8), [(5, 5, 20, 20)]) for shape in shapes]
    )
    detector = calibrate_batch_norms(build_test_detector("budget.narrow=0.125"))

    results = []
    for batch_size in (1, 2, 5):
        settings = compose_settings("budget=paper").model_copy(update={"resolution": 128, "batch_size": batch_size})
        backend = TorchBackend(detector, settings.scoring)
        backend.prefers_batches = True  # as on a GPU
        results.append(evaluate_backend(backend, split, settings, Reporter()).detections)
    for other in results[1:]:
        for expected, actual in zip(results[0], other, strict=True):
            assert len(expected.scores) > 20
            np.testing.assert_allclose(expected.scores[:20], actual.scores[:20], rtol=1e-4)
            np.testing.assert_allclose(expected.boxes[:20], actual.boxes[:20], atol=1e-2)


@pytest.mark.slow
def test_evaluate_backend_reproduces_the_stored_detections(finished_run):
    settings = finished_run.read_settings()
    backend = TorchBackend(load_detector(finished_run)[0], settings.scoring)
    split = read_split(settings, "val")
    _, detections = evaluate_backend(backend, split, settings, Reporter())
    for actual, stored in zip(detections, read_detections(finished_run.detections, split), strict=True):
        assert len(stored.scores)
        np.testing.assert_array_equal(actual.boxes, stored.boxes)


@pytest.mark.slow
def test_training_on_the_demo_reaches_a_minimum_map50(trained_run):
    assert json.loads((trained_run / "result.json").read_text())["map50"] > 0.15


@pytest.mark.slow
def test_eval_matches_the_logged_scores_and_pycocotools(skyablate, trained_run, tmp_path):
    logged = json.loads((trained_run / "result.json").read_text())
    result = skyablate("eval", trained_run, "batch_size=2", "--json", "--coco-json", tmp_path)
    actual = json.loads(result.out)
    assert actual["tiling"] is None
    for key in ("map50", "map50_95", "false_detection_rate", "miss_rate"):
        assert actual[key] == pytest.approx(logged[key], abs=1e-6)

    ground_truth = COCO(tmp_path / "truth.json")
    reference = COCOeval(ground_truth, ground_truth.loadRes(str(tmp_path / "detections.json")), "bbox")
    reference.params.maxDets = [500]
    reference.evaluate(), reference.accumulate()
    precision = reference.eval["precision"][..., 0, 0]
    assert actual["map50_95"] == pytest.approx(precision[precision >= 0].mean(), abs=1e-9)


@pytest.mark.slow
def test_eval_accepts_a_run_id_split_and_resolution(skyablate, finished_run):
    result = skyablate("eval", finished_run.id, f"store={finished_run.path.parent}", "split=test", "resolution=500")
    assert result.status == 0
    assert "on test at 150 px" in result.out
    assert "DEMO" in result.out


@pytest.mark.slow
def test_eval_submission_requires_visdrone_classes(skyablate, finished_run, tmp_path):
    result = skyablate("eval", finished_run.id, "--store", finished_run.path.parent, "--submission", tmp_path)
    assert "VisDrone's ten classes" in result.err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_resolve_for_evaluation_keeps_the_stored_val_split_for_new_data(finished_run, tmp_path):
    def resolve_val_split(run, *overrides, **keywords):
        source = resolve_for_evaluation(str(run.path), tmp_path, ["data=coco", "data.root=x", *overrides], **keywords)
        val_split = get_val_split(source.settings.data)
        assert val_split.pop("split_by") == "sequence"
        return val_split

    run_with_val_split = RunDirectory(shutil.copytree(finished_run.path, tmp_path / finished_run.id))
    run_with_val_split.write_settings(
        compose_settings("data=voc", "data.root=x", "data.split_seed=3", "data.val_share=0.3")
    )
    assert resolve_val_split(run_with_val_split) == {"val_share": 0.3, "split_seed": 3}
    assert resolve_val_split(run_with_val_split, "data.val_share=0") == {"val_share": 0, "split_seed": 3}
    assert resolve_val_split(finished_run) == {"val_share": 0, "split_seed": 0}
    assert resolve_val_split(finished_run, needs_train=True) == {"val_share": 0.2, "split_seed": 0}


@pytest.mark.slow
def test_eval_labels_tiled_scores(skyablate, finished_run):
    arguments = "eval", finished_run.path, "--tile", "512", "data.scenes.val=1"
    assert json.loads(skyablate(*arguments, "--json").out)["tiling"] == {"size": 512, "overlap": 0.2}
    assert "TILED: 512 px tiles" in skyablate(*arguments).out


def test_set_class_mapping_handles_reordered_classes(tmp_path):
    split = write_split(tmp_path, [(np.zeros((640, 640, 3), np.uint8), [(100, 100, 50, 50)])])
    settings = compose_settings("budget=paper")
    backend = FixedBoxBackend(settings, [(100, 100, 150, 150)])
    (record,) = split.records
    reversed_split = Split("val", split.classes[::-1], (replace(record, labels=9 - record.labels),))
    assert set_class_mapping(backend, split.classes, reversed_split, None)["car"] == ["car"]
    assert evaluate_backend(backend, reversed_split, settings, Reporter()).scores["map50_95"] == pytest.approx(1)
