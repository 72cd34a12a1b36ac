"""`skyablate export`: exports a model, and compares its accuracy and latency with those of its source."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from skyablate.config.schema import Settings
from skyablate.data.decoding import decode_image
from skyablate.evaluation.evaluator import evaluate_backend, set_class_mapping
from skyablate.evaluation.profiling import measure_latency
from skyablate.inference.backends.base import InferenceBackend
from skyablate.inference.export.graph import copy_model_files
from skyablate.inference.export.quantization import read_calibration_images, write_int8
from skyablate.inference.export.verify import export_and_verify_onnx, make_export_target
from skyablate.inference.loading import ModelSource, load_backend, load_torch_backend
from skyablate.records import PADDING_GRAY, Split
from skyablate.utils.progress import Reporter


def export_and_compare(
    source: ModelSource,
    export_format: str,
    output_path: Path,
    eval_split: Split | None,
    calibration_split: Split | None,
    match: str | None,
    reporter: Reporter,
) -> dict[str, Any]:
    """Export `source`, in INT8 if `calibration_split` is given. If the verification fails, nothing is written."""
    reporter.report_progress("Tracing", 0, 1)
    reference, class_names = load_torch_backend(source, "float32")
    if eval_split:
        set_class_mapping(reference, class_names, eval_split, match)
    with tempfile.TemporaryDirectory() as directory:
        target_arguments = source, class_names, reference.stride, export_format, Path(directory)
        target = make_export_target(*target_arguments)
        graph, exported, metadata = export_and_verify_onnx(reference, target)
        if calibration_split:
            images = read_calibration_images(source.settings, reference.stride, calibration_split, reporter)
            target = make_export_target(*target_arguments, int8=True)
            metadata |= write_int8(graph, exported, images, target, reporter)
            exported, _ = load_backend(target, "float32")

        backends = [reference, exported]
        if (auto_precision_backend := load_backend(target, "auto")[0]).precision != exported.precision:
            backends.append(auto_precision_backend)
        for backend in backends:
            backend.class_mapping = reference.class_mapping
        rows = [_measure_backend(backend, source.settings, eval_split, reporter) for backend in backends]
        files = copy_model_files(target, output_path)
    size_mb = sum(file.stat().st_size for file in files) / 1e6
    return {**metadata, "files": list(map(str, files)), "size_mb": size_mb, "rows": rows}


def _measure_backend(
    backend: InferenceBackend, settings: Settings, split: Split | None, reporter: Reporter
) -> dict[str, Any]:
    scores = evaluate_backend(backend, split, settings, reporter).scores if split else {}
    image = decode_image(split.records[0].image.path) if split else np.full((1080, 1920, 3), PADDING_GRAY, np.uint8)
    latency = measure_latency(backend, settings, image)
    return {
        "runtime": backend.runtime,
        "precision": backend.precision,
        **{key: scores.get(key) for key in ("map50", "map50_95")},
        "network_ms": latency["network"]["median_ms"],
        "total_ms": latency["total"]["median_ms"],
        **{key: latency[key] for key in ("input", "device")},
    }
