"""The cost of a model: parameters, FLOPs, size and latency."""

import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from skyablate.config.schema import Settings
from skyablate.data.decoding import decode_image
from skyablate.data.preprocessing import Preprocessor, pad_to_stride
from skyablate.errors import SkyablateError
from skyablate.inference.backends.base import InferenceBackend
from skyablate.inference.backends.torch import TorchBackend
from skyablate.models.detector import Detector
from skyablate.records import Pixels, Split

Size = tuple[int, int]  # width and height

WARMUP_FRAMES, MIN_FRAMES, MAX_FRAMES = 3, 10, 100
TIME_BUDGET_SECONDS = 0.5


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def count_flops(model: nn.Module, *inputs: Tensor) -> dict[str, int]:
    """Return the FLOPs of one forward pass, under `total` and under the name of each child module.

    As in the papers, only convolutions, matrix products and attention count, at two FLOPs per multiply-add.
    """
    # torch has no formula for its CPU attention kernel, and would count 0 FLOPs.
    cpu_attention = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _count_attention_flops}
    # The fast path runs a transformer layer as one fused call, which has no formula either.
    was_fastpath_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with FlopCounterMode(display=False, custom_mapping=cpu_attention) as counter:
            model(*inputs)
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fastpath_enabled)
    if not counter.get_total_flops():
        raise SkyablateError(f"No operation of {type(model).__name__} could be counted.")
    counts, root = counter.get_flop_counts(), type(model).__name__
    children = {name: sum(counts.get(f"{root}.{name}", {}).values()) for name, _ in model.named_children()}
    return {"total": counter.get_total_flops(), **children}


def count_cost(detector: Detector, settings: Settings, image_sizes: Sequence[Size]) -> dict[str, Any]:
    """Return the parameters, GFLOPs and size of `detector`, in total and by child module.

    `scored_gflops` is the mean over `image_sizes`, resized and padded as in evaluation. `gflops` is for one square
    input, as in the papers. With `resolution=native` there is no such square, and it equals `scored_gflops`.
    """
    backend, preprocessor = TorchBackend(detector, settings.scoring), Preprocessor(settings)
    input_sizes = Counter(_compute_input_size(preprocessor, size, backend.stride) for size in image_sizes)
    mean_pixels = sum(width * height * count for (width, height), count in input_sizes.items()) / len(image_sizes)
    modal_size, is_native = input_sizes.most_common(1)[0][0], settings.input_size == "native"
    width, height = modal_size if is_native else _compute_input_size(preprocessor, (1, 1), backend.stride)
    flops = count_flops(backend.network, backend.prepare_input([np.zeros((height, width, 3), np.uint8)]))
    # The FLOPs of a convolution are proportional to the pixel count, so one pass is enough for all sizes.
    pixel_ratio = mean_pixels / (width * height)
    gflops_factor = (pixel_ratio if is_native else 1) / 1e9
    scored_input = "{}x{}".format(*modal_size) if len(input_sizes) == 1 else f"{mean_pixels / 1e6:.2f} Mpx"
    return {
        "parameters": count_parameters(detector),
        "gflops": flops["total"] * gflops_factor,
        "gflops_input": scored_input if is_native else f"{width}x{height}",
        "scored_gflops": flops["total"] * pixel_ratio / 1e9,
        "scored_input": scored_input,
        "size_mb": count_parameters(detector) * torch.float16.itemsize / 1e6,
        "parts": {
            name: {"parameters": count_parameters(child), "gflops": flops[name] * gflops_factor}
            for name, child in detector.named_children()
            if count_parameters(child)
        },
    }


def time_stages(backend: InferenceBackend, preprocessor: Preprocessor, image: Pixels) -> np.ndarray:
    """Return (3,): the seconds of preprocessing, the network and postprocessing for the decoded `image`."""
    # No device synchronization is needed: the timed sequence begins and ends with arrays on the host.
    start_time = time.perf_counter()
    inputs = backend.prepare_input([resized := preprocessor(image)])
    preprocess_end_time = time.perf_counter()
    boxes, scores = backend.forward(inputs)
    network_end_time = time.perf_counter()
    backend.postprocess(boxes[0], scores[0], resized.shape[1::-1], image.shape[1::-1])
    return np.diff([start_time, preprocess_end_time, network_end_time, time.perf_counter()])


def measure_latency(backend: InferenceBackend, settings: Settings, image: Pixels) -> dict[str, Any]:
    """Time each stage from the decoded `image` to its boxes at batch size 1. Return medians and p95 in ms, and fps."""
    preprocessor, image_size = Preprocessor(settings), (image.shape[1], image.shape[0])
    timings = [time_stages(backend, preprocessor, image) for _ in range(WARMUP_FRAMES + MIN_FRAMES)][WARMUP_FRAMES:]
    while len(timings) < MAX_FRAMES and np.sum(timings) < TIME_BUDGET_SECONDS:
        timings.append(time_stages(backend, preprocessor, image))
    milliseconds = dict(zip(("preprocess", "network", "postprocess"), 1000 * np.transpose(timings), strict=True))
    milliseconds["total"] = 1000 * np.sum(timings, axis=1)
    return {
        "fps": float(1000 / np.median(milliseconds["total"])),
        **{
            stage: {"median_ms": float(np.median(times)), "p95_ms": float(np.percentile(times, 95))}
            for stage, times in milliseconds.items()
        },
        "frames": len(timings),
        "input": "{}x{}".format(*_compute_input_size(preprocessor, image_size, backend.stride)),
        "device": backend.device_description,
        "precision": backend.precision,
    }


def select_typical_image(split: Split, preprocessor: Preprocessor) -> Path:
    """Return the image of `split` whose resized area is nearest to the mean."""
    areas = np.prod([preprocessor.compute_output_size(*size) for size in split.image_sizes], axis=1)
    return split.records[np.abs(areas - areas.mean()).argmin()].image.path


def measure_cost(detector: Detector, settings: Settings, split: Split) -> dict[str, Any]:
    """Return `count_cost`, and the latency for a typical image of `split`."""
    image = decode_image(select_typical_image(split, Preprocessor(settings)))
    return _profile_detector(detector, settings, split.image_sizes, image)


def _profile_detector(detector: Detector, settings: Settings, sizes: Sequence[Size], image: Pixels) -> dict[str, Any]:
    latency = measure_latency(TorchBackend(detector, settings.scoring), settings, image)
    return {**count_cost(detector, settings, sizes), "fps": latency.pop("fps"), "latency": latency}


def _compute_input_size(preprocessor: Preprocessor, image_size: Size, stride: int) -> Size:
    width, height = preprocessor.compute_output_size(*image_size)
    return pad_to_stride(width, stride), pad_to_stride(height, stride)


def _count_attention_flops(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
    return sdpa_flop_count(query, key, value)
