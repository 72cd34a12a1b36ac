"""A store of finished runs that were never trained, for tests of the statistics and the report."""

import csv

import numpy as np

from skyablate.config.overrides import normalize_override
from skyablate.data.detection_files import save_detections
from skyablate.metrics.scoring import score
from skyablate.records import Detections
from skyablate.runs.job import JobFactory
from skyablate.studies.manifest import record_plan
from skyablate.studies.planner import Plan
from skyablate.studies.study import Study
from skyablate.studies.timing import StudyTiming, get_timing_path
from skyablate.utils.files import write_text
from support import compose_settings

SMALL_DATA_OVERRIDES = ("data.scenes.train=1", "data.scenes.val=6")
ONE_SCENE = ("data.scenes.train=1", "data.scenes.val=1")
DEVICE = "Test CPU, 2 threads"


def make_study(rows, **fields):
    """Build a `Study` from {name: overrides}, or from a list of names, whose rows then differ in learning rate."""
    if not isinstance(rows, dict):
        rows = {name: [f"optimizer.lr={(row_index + 1) / 1000}"] for row_index, name in enumerate(rows)}
    row_configs = [{"name": name, "overrides": overrides} for name, overrides in rows.items()]
    return Study.from_dict({"name": "synthetic", "rows": row_configs, **fields})


def write_store(
    store, study, seed_count=3, *, results=None, recalls=None, overrides=SMALL_DATA_OVERRIDES, departures=(), demo=False
):
    """Write every run of `study` to `store / manifest.rows[name].runs[seed]`, and return the manifest.

    Detections are sampled around the ground truth and then scored. `recalls` maps a row name to the fraction of
    objects that it detects (default 0.6). `results` maps a row name to values that override those in `result.json`;
    a list has one value per seed. The data are demo scenes, but the results are marked as demo only if `demo` is set.
    """
    make_job, cells = JobFactory(), {}
    for row_index, row in enumerate(study.rows):
        settings = compose_settings(*map(normalize_override, (*study.overrides, *row.overrides, *overrides)))
        cells[row.name] = [
            make_job(row.name, study.name, settings.model_copy(update={"seed": seed, "store": str(store)}))
            for seed in range(seed_count)
        ]
        for seed, job in enumerate(cells[row.name]):
            row_results = (results or {}).get(row.name, {})
            seed_results = {
                key: value[seed] if isinstance(value, list) else value for key, value in row_results.items()
            }
            if not job.run.is_finished:
                _write_run(job, row_index, (recalls or {}).get(row.name, 0.6), {"demo": demo, **seed_results})
    manifest = record_plan(Plan(study, cells, departures))
    rng = np.random.default_rng(0)
    write_timing(store, manifest, {name: rng.normal(1000 / (10 + index), 0.5, 5) for index, name in enumerate(cells)})
    return manifest


def write_timing(store, manifest, fps_by_row):
    """Store the joint timing of `manifest`, from each row's FPS per round."""
    fps_by_run_id = {
        run_id: list(fps) for name, fps in fps_by_row.items() for run_id in manifest.rows[name].runs.values()
    }
    write_text(
        get_timing_path(store, manifest), StudyTiming(device=DEVICE, fps_by_run_id=fps_by_run_id).model_dump_json()
    )


def generate_noisy_detections(split, recall, rng):
    """Jitter a `recall` fraction of the ground truth, and add duplicates, wrong labels and background boxes."""
    detections = []
    for record in split.records:
        indices = np.concatenate([np.flatnonzero(rng.random(len(record.boxes)) < p) for p in (recall, 0.1)])
        boxes = record.boxes[indices]
        boxes = boxes + np.tile(rng.normal(0, 0.09, (len(boxes), 2)) * (boxes[:, 2:] - boxes[:, :2]), 2)
        corners = rng.random((8, 2)) * (record.image.width - 20, record.image.height - 20)
        boxes = np.concatenate([boxes, np.hstack([corners, corners + 20])])
        labels = rng.integers(len(split.classes), size=len(boxes))
        correct_indices = np.flatnonzero(rng.random(len(indices)) < 0.9)
        labels[correct_indices] = record.labels[indices][correct_indices]
        scores = np.concatenate([rng.uniform(0.2, 1, len(indices)), rng.uniform(0.01, 0.6, len(corners))])
        detections.append(Detections(boxes, scores, labels))
    return detections


def make_latency(median_ms, device=DEVICE):
    fractions = {"preprocess": 0.05, "network": 0.75, "postprocess": 0.2, "total": 1}
    stages = {
        stage: {"median_ms": fraction * median_ms, "p95_ms": 1.1 * fraction * median_ms}
        for stage, fraction in fractions.items()
    }
    return {**stages, "frames": 30, "input": "160x96", "device": device, "precision": "float32"}


def _write_run(job, row_index, recall, result_overrides):
    settings, run, split = job.settings, job.run, job.scored
    rng = np.random.default_rng([row_index, settings.seed])
    detections = generate_noisy_detections(split, recall, rng)
    scoring = settings.scoring.model_dump(include={"max_detections", "confidence", "common_false_rate"})
    protocols = score(split, detections, **scoring)
    median_ms, parameters = 10 + row_index + rng.normal(0, 0.05), 1_000_000 + 50_000 * row_index
    result = {
        "id": run.id,
        "split": settings.split,
        "images": {"train": len(job.train.records), settings.split: len(split.records)},
        "protocol": "coco",
        "classes": list(split.classes),
        **protocols.pop("coco"),
        **protocols,
        "parameters": parameters,
        "gflops": 4 + row_index / 4,
        "gflops_input": f"{settings.input_size}x{settings.input_size}",
        "size_mb": parameters * 2 / 1e6,
        "fps": 1000 / median_ms,
        "latency": make_latency(median_ms),
        "train_images_per_s": 100.0,
        "train_seconds": 20.0,
        "inputs": job.inputs,
        "provenance": [{"device": DEVICE, "precision": "float32", "code": {"skyablate": "synthetic"}}],
        **result_overrides,
    }
    run.write_settings(settings)
    save_detections(run.detections, split, detections)
    _write_curves(run.curves, settings.epochs, result)
    run.write_result(result)


def _write_curves(path, epochs, result):
    """Write `curves.csv`. As in a real run, only some epochs have validation metrics."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["epoch", "box_loss", "objectness_loss", "class_loss", "lr", "map50", "map50_95"])
        for epoch in range(1, epochs + 1):
            is_validated = epoch % 3 == 0 or epoch == epochs
            scores = [result[key] * (epoch / epochs) ** 0.5 if is_validated else "" for key in ("map50", "map50_95")]
            losses = [(start - result["map50"] / 50) / epoch**0.3 for start in (0.15, 0.1, 0.06)]
            writer.writerow([epoch, *losses, 0.01 * (1 - (epoch - 1) / epochs), *scores])
