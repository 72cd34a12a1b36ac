"""Time skyablate's scorer against pycocotools on generated input of the size of VisDrone's val split.

skyablate computes both protocols and the error rates. pycocotools computes only the COCO protocol, at one `maxDets`.
"""

import argparse
import io
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from skyablate.data.readers.visdrone import CLASSES
from skyablate.metrics.coco import to_coco_json
from skyablate.metrics.scoring import score
from skyablate.records import Boxes, Detections, ImageFile, Record, Split

WIDTH, HEIGHT = 1360, 765
MAX_DETECTIONS = 500
TARGET_RATIO = 20
CLASS_FREQUENCIES = np.array([23, 13, 3, 36, 5, 2, 3, 1, 1, 13]) / 100  # cars and people dominate, as in VisDrone


def sample_boxes(rng: np.random.Generator, box_count: int, median_side: float) -> Boxes:
    sizes = rng.lognormal(np.log(median_side), 0.6, (box_count, 1)) * rng.uniform(0.7, 1.4, (box_count, 2))
    corners = rng.uniform(0, 1, (box_count, 2)) * ([WIDTH, HEIGHT] - sizes).clip(min=0)
    return np.hstack([corners, corners + sizes + 1])


def generate_image(rng: np.random.Generator, name: str) -> tuple[Record, Detections]:
    """Generate about 70 ground-truth boxes, and detections of which half are jittered copies and half random."""
    box_count = 1 + int(rng.gamma(2, 35))
    boxes, labels = sample_boxes(rng, box_count, 24).round(), rng.choice(len(CLASSES), box_count, p=CLASS_FREQUENCIES)
    regions = sample_boxes(rng, rng.poisson(2.5), 60).round()
    record = Record(ImageFile(Path(f"{name}.jpg"), WIDTH, HEIGHT, name), boxes, labels, regions)

    gt_indices = rng.integers(box_count, size=MAX_DETECTIONS // 2)
    sizes = np.tile(boxes[gt_indices, 2:] - boxes[gt_indices, :2], 2)
    jittered_boxes = boxes[gt_indices] + sizes * rng.normal(0, 0.12, sizes.shape).clip(-0.45, 0.45)
    predicted_boxes = np.vstack([jittered_boxes, sample_boxes(rng, MAX_DETECTIONS // 2, 24)])
    random_labels = rng.choice(len(CLASSES), MAX_DETECTIONS // 2, p=CLASS_FREQUENCIES)
    predicted_labels = np.concatenate([labels[gt_indices], random_labels])
    scores = np.concatenate([rng.beta(1, 2, MAX_DETECTIONS // 2), rng.beta(1, 8, MAX_DETECTIONS // 2)])
    order = np.argsort(-scores)
    return record, Detections(predicted_boxes[order], scores[order], predicted_labels[order])


def time_pycocotools(split: Split, detections: list[Detections]) -> tuple[float, float]:
    """Return pycocotools' seconds and mAP50:95. Building its input is not timed."""
    dataset, results = to_coco_json(split, detections, MAX_DETECTIONS)
    start_time = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        ground_truth = COCO()
        ground_truth.dataset = dataset
        ground_truth.createIndex()
        evaluator = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
        evaluator.params.maxDets = [MAX_DETECTIONS]
        evaluator.evaluate()
        evaluator.accumulate()
    precision = evaluator.eval["precision"][..., 0, 0]
    return time.perf_counter() - start_time, float(precision[precision >= 0].mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=548)
    image_count = parser.parse_args().images

    rng = np.random.default_rng(0)
    images = [generate_image(rng, f"{index:05}") for index in range(image_count)]
    split = Split("val", CLASSES, tuple(record for record, _ in images), is_visdrone=True)
    detections = [image_detections for _, image_detections in images]

    start_time = time.perf_counter()
    our_map = score(split, detections, max_detections=MAX_DETECTIONS)["coco"]["map50_95"]
    our_seconds = time.perf_counter() - start_time
    reference_seconds, reference_map = time_pycocotools(split, detections)

    print(f"{image_count} images x {MAX_DETECTIONS} detections")
    print(f"skyablate    {our_seconds:6.2f} s   mAP50:95 {our_map:.12f}")
    print(f"pycocotools  {reference_seconds:6.2f} s   mAP50:95 {reference_map:.12f}")
    print(f"ratio        {reference_seconds / our_seconds:6.1f} x   (target {TARGET_RATIO} x)")
    if abs(our_map - reference_map) > 1e-9:
        raise SystemExit("The two scorers disagree.")


if __name__ == "__main__":
    main()
