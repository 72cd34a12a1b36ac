"""Estimates the cost of unfinished jobs from a few training steps that are timed on this machine."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from skyablate.builders import compute_input_size
from skyablate.config.schema import MAX_INPUT_SIZE
from skyablate.data.datasets import count_crops_per_epoch
from skyablate.data.preprocessing import Preprocessor
from skyablate.evaluation.profiling import count_cost
from skyablate.runs.job import Job
from skyablate.training.cuda_graph import FastStep
from skyablate.training.preflight import build_dummy_step
from skyablate.training.progress import compute_epoch_length
from skyablate.training.step import compute_losses, sum_losses
from skyablate.utils.device import configure_backends, select_device, select_precision
from skyablate.utils.progress import Reporter

# On a CPU, the time is proportional to the pixels, so a smaller batch is timed and scaled. On a GPU it is not.
MAX_CPU_SIDE, MAX_CPU_BATCH_SIZE = 256, 8


def estimate_jobs(jobs: Sequence[Job], reporter: Reporter) -> dict[str, dict[str, Any]]:
    """Return, by run id, `parameters`, `gflops` and the `seconds` of the whole training."""
    configure_backends()
    estimates: dict[str, dict[str, Any]] = {}
    for index, job in enumerate(jobs):
        reporter.report_progress("Timing", index, len(jobs))
        if job.recipe_id not in estimates:
            estimates[job.recipe_id] = _estimate_job(job)
    return {job.run.id: estimates[job.recipe_id] for job in jobs}


def _estimate_job(job: Job) -> dict[str, Any]:
    settings = job.settings
    device = select_device(settings.device)
    batch_size, max_side = settings.batch_size // settings.devices, MAX_INPUT_SIZE
    if device.type == "cpu":
        batch_size, max_side = min(batch_size, MAX_CPU_BATCH_SIZE), MAX_CPU_SIDE
    detector, criterion, batch = build_dummy_step(job, batch_size, device, max_side)
    cost = count_cost(detector, settings, job.scored.image_sizes)
    if settings.minutes:
        return {**cost, "seconds": 60 * settings.minutes}
    precision = select_precision(settings.precision, device)
    # Compiling would take longer than a dry run should.
    uncompiled_settings = settings.model_copy(update={"compile": settings.compile and "auto"})
    scaler = torch.amp.GradScaler(enabled=False)
    fast_step = FastStep(detector, criterion, uncompiled_settings, precision, device, scaler, Reporter())

    def time_step() -> float:
        start_time = time.perf_counter()
        loss = sum_losses(
            fast_step.accumulate_gradients(batch) or compute_losses(detector, criterion, batch, precision)
        )
        if loss.requires_grad:
            loss.backward()
        loss.item()  # synchronizes the device
        return time.perf_counter() - start_time

    # The first step also selects kernels and allocates memory.
    side = compute_input_size(settings, detector.stride)
    seconds_per_image = min(time_step() for _ in range(3)) / batch_size * (side / batch.images.shape[1]) ** 2
    sample_count = len(job.train.records)
    if settings.crops:
        preparation = Preprocessor(settings)
        sample_count = count_crops_per_epoch(
            [preparation.compute_output_size(*size) for size in job.train.image_sizes], side
        )
    return {**cost, "seconds": seconds_per_image * compute_epoch_length(settings, sample_count) * settings.epochs}
