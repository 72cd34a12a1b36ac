"""The `coco` protocol: pycocotools' average precision in original pixels, for any `max_detections`.

Metrics are read from the evaluator's precision array, because its `summarize` assumes 100 detections per image.
"""

import io
import json
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import hotcoco
import numpy as np

from skyablate.errors import SkyablateError, format_suggestion
from skyablate.metrics.box_table import BoxTable, Floats, Mask
from skyablate.ops.boxes import compute_area
from skyablate.records import CocoId, Detections, Split
from skyablate.utils.files import atomic_directory, write_text

JSON_FILES = ("truth.json", "detections.json")
_IOU_50, _IOU_75 = 0, 5  # indices among the ten IoU thresholds

Json = dict[str, Any]


def compute_coco_metrics(split: Split, ground_truth: BoxTable, detections: BoxTable, engine: str = "fast") -> Json:
    """Score all `detections`; the caller applies `max_detections`. A class or size without ground truth gives None."""
    if engine not in _ENGINES:
        raise SkyablateError(
            f"engine must be {' or '.join(_ENGINES)}, not '{engine}'.{format_suggestion(engine, _ENGINES)}"
        )
    precision = _ENGINES[engine](split, ground_truth, detections)  # (IoU thresholds, recalls, classes, sizes)
    all_sizes, small, medium, large = np.moveaxis(precision, -1, 0)
    labels = range(len(split.classes))
    return {
        "map50": _compute_mean(all_sizes[_IOU_50]),
        "map50_95": _compute_mean(all_sizes),
        "map75": _compute_mean(all_sizes[_IOU_75]),
        "map_small": _compute_mean(small),
        "map_medium": _compute_mean(medium),
        "map_large": _compute_mean(large),
        "ap50_per_class": [_compute_mean(all_sizes[_IOU_50, :, label]) for label in labels],
        "ap50_95_per_class": [_compute_mean(all_sizes[:, :, label]) for label in labels],
    }


def compute_class_precision(split: Split, ground_truth: BoxTable, detections: BoxTable) -> Floats:
    """Return (classes, 101): the interpolated precision at IoU 0.5 and the recalls 0, 0.01, ..., 1.

    The mean of a class's values is its AP50. They are -1 for a class without ground truth.
    """
    evaluator = _build_hotcoco_evaluator(split, ground_truth, detections)
    params = evaluator.params
    params.iouThrs, params.areaRng = [0.5], params.areaRng[:1]
    return _run_evaluator(evaluator, detections)[0, :, :, 0].T


def to_coco_json(split: Split, detections: Sequence[Detections], max_detections: int = 500) -> tuple[Json, list[Json]]:
    """Convert to a COCO ground-truth document and a result list with at most `max_detections` entries per image."""
    table = BoxTable.from_detections(split, detections).select_top_per_image(max_detections)
    ids = _get_dataset_ids(split)
    results = _to_result_json(table, ids)
    if split.coco_categories is None:  # generated ids are meaningless without the ground truth, so add the names
        for result, index, label in zip(results, table.image_indices.tolist(), table.labels.tolist(), strict=True):
            record = split.records[index]
            result.update(file_name=record.long_name or record.image.path.name, category_name=split.classes[label])
    return _to_ground_truth_json(split, BoxTable.from_ground_truth(split), ids), results


def check_coco_json_directory(directory: Path) -> None:
    """Raise if `directory` has only one of JSON_FILES, which then has another source, such as `skyablate predict`."""
    existing = [directory / name for name in JSON_FILES if (directory / name).exists()]
    if len(existing) == 1:
        raise SkyablateError(f"{existing[0]} was not written by --coco-json and would be lost. Use another directory.")


def write_coco_json(directory: Path, split: Split, detections: Sequence[Detections], max_detections: int) -> None:
    check_coco_json_directory(directory)
    with atomic_directory(directory) as temporary_directory:
        for name, document in zip(JSON_FILES, to_coco_json(split, detections, max_detections), strict=True):
            write_text(temporary_directory / name, json.dumps(document))


def _compute_mean(precision: Floats) -> float | None:
    defined = precision[precision >= 0]  # the evaluators write -1 where there is no ground truth
    return float(defined.mean()) if defined.size else None


def _run_hotcoco(split: Split, ground_truth: BoxTable, detections: BoxTable) -> Floats:
    return _run_evaluator(_build_hotcoco_evaluator(split, ground_truth, detections), detections)


def _build_hotcoco_evaluator(split: Split, ground_truth: BoxTable, detections: BoxTable) -> Any:
    ids = _make_consecutive_ids(split)
    image_ids = np.array(ids.images)
    table, areas, is_crowd = _build_annotations(split, ground_truth)
    coco = hotcoco.COCO.from_arrays(
        _to_image_json(split, ids),
        _to_category_json(split, ids),
        image_ids[table.image_indices],
        table.labels + 1,
        table.xywh,
        area=areas,
        iscrowd=is_crowd,
    )
    columns = [image_ids[detections.image_indices], detections.xywh, detections.scores, detections.labels + 1]
    return hotcoco.COCOeval(coco, coco.load_res(np.column_stack(columns)), "bbox")


def _run_pycocotools(split: Split, ground_truth: BoxTable, detections: BoxTable) -> Floats:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    ids = _make_consecutive_ids(split)
    with redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        coco = COCO()
        coco.dataset = _to_ground_truth_json(split, ground_truth, ids)
        coco.createIndex()
        results = coco.loadRes(_to_result_json(detections, ids)) if len(detections) else COCO()  # loadRes fails on []
        return _run_evaluator(COCOeval(coco, results, "bbox"), detections)


_ENGINES = {"fast": _run_hotcoco, "pycocotools": _run_pycocotools}


def _run_evaluator(evaluator: Any, detections: BoxTable) -> Floats:
    # `maxDets` applies per class. `max_detections` applies across classes and already has, so `maxDets` must not.
    evaluator.params.maxDets = [int(np.bincount(detections.image_indices).max(initial=1))]
    evaluator.evaluate()
    evaluator.accumulate()
    return np.asarray(evaluator.eval["precision"])[..., 0]


class _CocoIds(NamedTuple):
    images: list[CocoId]  # by index in the split
    categories: list[CocoId]  # by label


def _get_dataset_ids(split: Split) -> _CocoIds:
    """Return the ids in the dataset's COCO file, so that results can be scored against it, or else ids from 1."""
    image_ids = [number if record.coco_id is None else record.coco_id for number, record in enumerate(split.records, 1)]
    ids_by_name = {name: category_id for category_id, name in (split.coco_categories or {}).items()}
    if not ids_by_name.keys() >= set(split.classes):
        ids_by_name = {name: category_id for category_id, name in enumerate(split.classes, 1)}
    return _CocoIds(image_ids, [ids_by_name[name] for name in split.classes])


def _make_consecutive_ids(split: Split) -> _CocoIds:
    """Number the images from 1 in the order of their dataset ids, by which pycocotools breaks score ties."""
    ranks = np.argsort(np.argsort(_get_dataset_ids(split).images))
    return _CocoIds((ranks + 1).tolist(), list(range(1, len(split.classes) + 1)))


def _build_annotations(split: Split, ground_truth: BoxTable) -> tuple[BoxTable, Floats, Mask]:
    """Return the ground truth followed by the crowd regions, with the `area` and `iscrowd` of every box."""
    tables = [ground_truth] if ground_truth.crowds is None else [ground_truth, ground_truth.crowds]
    columns = zip(*((table.image_indices, table.xywh, table.labels, table.scores) for table in tables), strict=True)
    image_indices, xywh, labels, scores = map(np.concatenate, columns)
    areas = compute_area(xywh, "xywh")
    starts = np.searchsorted(ground_truth.image_indices, np.arange(len(split.records)))
    for record, start in zip(split.records, starts, strict=True):
        if record.areas is not None:
            areas[start : start + len(record.areas)] = record.areas
    return BoxTable(image_indices, xywh, labels, scores), areas, np.arange(len(areas)) >= len(ground_truth)


def _to_ground_truth_json(split: Split, ground_truth: BoxTable, ids: _CocoIds) -> Json:
    table, areas, crowd_mask = _build_annotations(split, ground_truth)
    rows = zip(_to_box_json(table, ids), areas.tolist(), crowd_mask.tolist(), strict=True)
    return {
        "info": {"description": split.name},
        "images": _to_image_json(split, ids),
        "categories": _to_category_json(split, ids),
        # Ids start at 1, because pycocotools treats a match with annotation 0 as no match.
        "annotations": [
            {"id": annotation_id, **box, "area": area, "iscrowd": int(is_crowd)}
            for annotation_id, (box, area, is_crowd) in enumerate(rows, 1)
        ],
    }


def _to_image_json(split: Split, ids: _CocoIds) -> list[Json]:
    return [
        {"id": id_, "file_name": record.image.path.name, "width": record.image.width, "height": record.image.height}
        for id_, record in zip(ids.images, split.records, strict=True)
    ]


def _to_category_json(split: Split, ids: _CocoIds) -> list[Json]:
    return [{"id": id_, "name": name} for id_, name in zip(ids.categories, split.classes, strict=True)]


def _to_result_json(table: BoxTable, ids: _CocoIds) -> list[Json]:
    return [{**box, "score": score} for box, score in zip(_to_box_json(table, ids), table.scores.tolist(), strict=True)]


def _to_box_json(table: BoxTable, ids: _CocoIds) -> list[Json]:
    rows = zip(table.image_indices.tolist(), table.labels.tolist(), table.xywh.tolist(), strict=True)
    return [{"image_id": ids.images[i], "category_id": ids.categories[label], "bbox": box} for i, label, box in rows]
