"""Evaluating a backend on a split, without importing torch.

`skyablate eval` and the export check call `evaluate_backend`. Training runs its own loop over batches, with the same
`InferenceBackend.postprocess`, `get_score_options` and `Evaluation`.
"""

from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

from skyablate.config.schema import Settings
from skyablate.data.decoding import decode_image
from skyablate.data.image_cache import ResizedImageCache
from skyablate.data.preprocessing import group_by_padded_shape
from skyablate.evaluation.class_matching import match_classes
from skyablate.inference.backends.base import InferenceBackend
from skyablate.inference.loading import ModelSource, load_backend
from skyablate.inference.predictor import Predictor
from skyablate.inference.tile_merging import select_detections
from skyablate.inference.tiling import Tiling
from skyablate.metrics.scoring import score
from skyablate.records import Detections, Split
from skyablate.utils.prefetch import map_with_prefetch
from skyablate.utils.progress import Reporter


class Evaluation(NamedTuple):
    scores: dict[str, Any]  # the `coco` protocol at the top level; the official one, if it applies, under `visdrone`
    detections: list[Detections]

    @classmethod
    def from_protocols(cls, protocols: Mapping[str, dict[str, Any]], detections: list[Detections]) -> "Evaluation":
        other_protocols = {name: scores for name, scores in protocols.items() if name != "coco"}
        return cls({**protocols["coco"], **other_protocols}, detections)


def get_score_options(settings: Settings) -> dict[str, Any]:
    return settings.scoring.model_dump(include={"max_detections", "confidence", "common_false_rate"})


def evaluate_backend(
    backend: InferenceBackend, split: Split, settings: Settings, reporter: Reporter, tiling: Tiling | None = None
) -> Evaluation:
    """Run `backend` on every image of `split`, and compute the metrics."""
    predictor = Predictor(backend, split.classes, settings, tiling)
    if tiling:
        batches = [[index] for index in range(len(split.records))]
    else:
        images = ResizedImageCache(split, predictor.preprocessor, reporter)
        batch_size = settings.batch_size if backend.prefers_batches else 1
        batches = list(group_by_padded_shape(images.sizes.tolist(), backend.stride, batch_size))

    def predict_batch(indices: list[int]) -> list[Detections]:
        files = [split.records[index].image for index in indices]
        if tiling:
            merged = predictor.detect_objects(decode_image(files[0].path, settings.raster))
            return [select_detections(merged, slice(settings.scoring.max_detections))]
        return backend([images[index] for index in indices], [file.size for file in files])

    by_index: dict[int, Detections] = {}
    with closing(map_with_prefetch(predict_batch, batches, backend.num_streams)) as results:
        for indices, result in zip(batches, results, strict=True):
            by_index.update(zip(indices, result, strict=True))
            reporter.report_progress("Scoring", len(by_index), len(split.records))
    detections = [by_index[index] for index in range(len(split.records))]
    return Evaluation.from_protocols(score(split, detections, **get_score_options(settings)), detections)


def evaluate_source(
    source: ModelSource, split: Split, match: str | None, tiling: Tiling | None, reporter: Reporter
) -> Evaluation:
    """Load and evaluate `source`. The scores also have `matched_classes`, the result of `set_class_mapping`."""
    backend, class_names = load_backend(source, "float32", len(split.records))
    matched_classes = set_class_mapping(backend, class_names, split, match)
    scores, detections = evaluate_backend(backend, split, source.settings, reporter, tiling)
    return Evaluation({**scores, "matched_classes": matched_classes}, detections)


def score_subset(evaluation: Evaluation, split: Split, subset: Split, settings: Settings) -> Evaluation:
    """Return `evaluation`, which is of `split`, for only the images of `subset`."""
    if len(subset.records) == len(split.records):
        return evaluation
    by_name = dict(zip((record.name for record in split.records), evaluation.detections, strict=True))
    detections = [by_name[record.name] for record in subset.records]
    rescored = Evaluation.from_protocols(score(subset, detections, **get_score_options(settings)), detections)
    return Evaluation(evaluation.scores | rescored.scores, detections)


def set_class_mapping(
    backend: InferenceBackend, class_names: tuple[str, ...], split: Split, match: str | None
) -> dict[str, list[str]] | None:
    """Make `backend` output the labels of `split`. Return the `class_names` for each of its classes, None if equal."""
    mapping = match_classes(class_names, split.classes, match)
    if class_names == split.classes and mapping == [[index] for index in range(len(class_names))]:
        return None
    backend.class_mapping = mapping
    return {name: [class_names[index] for index in mapping[label]] for label, name in enumerate(split.classes)}
