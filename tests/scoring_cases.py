"""Small splits for scoring tests, either explicit or generated from a seed. Box arguments are xywh."""

from pathlib import Path

import numpy as np

from skyablate.records import Detections, ImageFile, Record, Split

CLASSES = ("car", "bus", "van")
CAR, BUS, VAN = range(3)


def to_xyxy(boxes):
    boxes = np.array(boxes, dtype=float).reshape(-1, 4)
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def make_record(*objects, ignored=(), size=(1920, 1080), name="image"):
    """Build a `Record` from (x, y, w, h, label) tuples."""
    rows = np.array(objects, dtype=float).reshape(-1, 5)
    image = ImageFile(Path(f"{name}.jpg"), *size, digest=name)
    return Record(image, to_xyxy(rows[:, :4]), rows[:, 4].astype(np.int64), to_xyxy(ignored))


def make_detections(*detections):
    """Build `Detections` from (x, y, w, h, label, score) tuples."""
    rows = np.array(detections, dtype=float).reshape(-1, 6)
    return Detections(to_xyxy(rows[:, :4]), rows[:, 5], rows[:, 4].astype(np.int64))


def make_split(*records, is_visdrone=True):
    return Split("val", CLASSES, records, is_visdrone)


def generate_dense_rows(seed):
    """Return (ground truth, ignored regions, detections) as lists of rows, for each of four 120x90 images.

    Quantized coordinates and scores make edge cases common: equal scores, equal IoUs, IoUs exactly at a threshold and
    sizes that end in .5. Boxes extend past the image, and some have zero area.
    """
    rng = np.random.default_rng(seed)

    def sample_boxes(count, sides):
        return np.hstack([rng.integers(-1, 24, (count, 2)) * 4, rng.choice(sides, (count, 2))]).astype(float)

    images = []
    for count in rng.choice([0, 1, 6, 12], 4):
        objects = np.column_stack([sample_boxes(count, [0, 8, 10, 20, 32, 40, 100]), rng.integers(0, 3, count)])
        neighbors = objects[: count // 2] + rng.choice([0, 2, 4]) * np.array([1, 0, 0, 0, 0])
        gt = np.vstack([objects, neighbors])
        jittered = gt[rng.integers(0, max(len(gt), 1), rng.choice([0, 2, 3]) * len(gt))]
        jittered[:, :4] += rng.choice([0, 0, 0, 1, 2, 0.5, 0.1, 4], (len(jittered), 4))
        background = np.column_stack([sample_boxes(3, [4, 12.5, 30]), rng.integers(0, 3, 3)])[: rng.integers(0, 4)]
        boxes = rng.permutation(np.vstack([jittered, background]))
        detections = np.column_stack([boxes, rng.integers(1, 12, len(boxes)) / 12])
        images.append((gt.tolist(), sample_boxes(rng.integers(0, 4), [0, 10, 25, 50]).tolist(), detections.tolist()))
    return images


def generate_dense_split(seed):
    rows = generate_dense_rows(seed)
    records = [
        make_record(*ground_truth, ignored=regions, size=(120, 90), name=f"image{index}")
        for index, (ground_truth, regions, _) in enumerate(rows)
    ]
    return make_split(*records), [make_detections(*detections) for _, _, detections in rows]


def compute_reference_iou(a, b):
    width = min(a[0] + a[2], b[0] + b[2]) - max(a[0], b[0])
    height = min(a[1] + a[3], b[1] + b[3]) - max(a[1], b[1])
    if width <= 0 or height <= 0:
        return 0
    return width * height / (a[2] * a[3] + b[2] * b[3] - width * height)


def match_sequentially(ground_truth, detections, threshold):
    """Match one image with a reference loop, and return {detection index: ground-truth index}."""
    matches = {}
    for index in sorted(range(len(detections)), key=lambda index: -detections[index][5]):
        candidates = [
            (compute_reference_iou(detections[index], gt), gt_index)
            for gt_index, gt in enumerate(ground_truth)
            if gt[4] == detections[index][4] and gt_index not in matches.values()
        ]
        if candidates and max(candidates)[0] >= threshold:
            matches[index] = max(candidates)[1]
    return matches
