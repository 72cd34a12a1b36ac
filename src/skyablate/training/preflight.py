"""Building and stepping every job before any trains: to find errors and to measure memory."""

import gc
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import psutil
import torch
from pytorch_lightning import Trainer
from torch import nn

from skyablate.builders import (
    build_criterion,
    build_detector,
    build_optimizer_factory,
    build_transforms,
    compute_input_size,
    load_initial_weights,
)
from skyablate.config.groups import NETWORK_GROUPS
from skyablate.config.instantiate import instantiate_partial
from skyablate.config.schema import MAX_INPUT_SIZE, Settings
from skyablate.data.preprocessing import Preprocessor, pad_to_stride
from skyablate.data.transforms import Sample
from skyablate.detection import Criterion
from skyablate.errors import SkyablateError, format_error
from skyablate.evaluation.profiling import count_parameters
from skyablate.models.detector import Detector
from skyablate.models.weights import fork_rng
from skyablate.records import Split
from skyablate.runs.job import GpuMemory, Job
from skyablate.runs.run_id import get_hashed_settings
from skyablate.structures import Batch
from skyablate.training.loggers.run_loggers import check_loggers
from skyablate.training.lr_scheduler import build_parameter_groups
from skyablate.training.step import collect_modules, compute_losses, forward_with_autocast, make_dummy_batch, sum_losses
from skyablate.training.trainer import build_trainer_arguments, build_user_callbacks, filter_lightning_messages
from skyablate.utils.device import (
    configure_backends,
    get_device_name,
    require_devices,
    require_usable_gpu,
    select_device,
    select_precision,
)
from skyablate.utils.precision import PRECISIONS
from skyablate.utils.progress import Reporter

BOXES_PER_IMAGE = 150
# Float32 copies of the parameters beyond those of one step: the average, the optimizer state and the gradient sum.
STATE_COPY_COUNT = 4


def check_jobs(jobs: Sequence[Job], on_this_machine: bool, reporter: Reporter) -> GpuMemory | None:
    """Raise for the first job that cannot train, and report jobs that differ in name only.

    If several jobs will train on this machine's GPUs, returns the largest memory requirement and the free memory.
    """
    configure_backends()
    filter_lightning_messages(reporter)
    checked_recipes: set[str] = set()
    jobs_by_behavior: dict[str, Job] = {}
    gpu_memory = None
    for job_number, job in enumerate(jobs, start=1):
        settings = job.settings.model_copy(update={"seed": 0})
        if (recipe := settings.model_dump_json()) not in checked_recipes:
            checked_recipes.add(recipe)
            if on_this_machine:
                require_usable_gpu(settings.device)
            try:
                behavior, bytes_per_pixel = _run_small_step(job, settings)
                if on_this_machine:
                    require_devices(settings.device, settings.devices)
                    if select_device(settings.device).type == "cpu":
                        _require_host_memory(settings, bytes_per_pixel)
                    elif len(jobs) > 1:  # a single job's first step is the same test, and nothing trains before it
                        gpu_memory = _measure_gpu_memory(job, gpu_memory)
            except Exception as error:
                raise SkyablateError(
                    f"{job.label}: {format_error(error)}" if len(jobs) > 1 else format_error(error)
                ) from None
            other_settings = {
                key: value for key, value in get_hashed_settings(settings).items() if key not in NETWORK_GROUPS
            }
            first_job = jobs_by_behavior.setdefault(json.dumps([behavior, other_settings, job.inputs]), job)
            if first_job is not job:
                reporter.report_message(
                    f"'{job.label}' builds the same model as '{first_job.label}': what differs has no effect."
                )
        reporter.report_progress("Checking jobs", job_number, len(jobs))
    return gpu_memory


def _run_small_step(job: Job, settings: Settings) -> tuple[list[float], float]:
    """Build every part, and take one optimizer step on small images on the CPU.

    Returns numbers that are equal for two settings only if they build the same model, and the bytes that the backward
    pass keeps per input pixel in float32.
    """
    job.select_code()
    Preprocessor(settings)
    check_loggers(settings)
    # The Trainer validates its arguments when it is built.
    Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, **build_trainer_arguments(settings))
    torch.use_deterministic_algorithms(False)
    build_user_callbacks(settings)
    instantiate_partial("scheduler", settings.scheduler)(0, 1, settings.schedule.final_lr_factor)
    detector, criterion = build_detector(settings, len(job.train.classes)), build_criterion(settings)
    _run_transforms(settings, compute_input_size(settings, detector.stride))
    load_initial_weights(detector, settings, resuming=job.run.checkpoint.is_file())
    optimizer = build_optimizer_factory(settings)(build_parameter_groups(collect_modules(detector, criterion)))

    batch_size, side = min(settings.batch_size // settings.devices, 2), 3 * detector.stride
    saved_bytes: dict[int, int] = {}

    def record_saved_map(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.ndim == 4 and len(tensor) == batch_size and not isinstance(tensor, nn.Parameter):
            saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with fork_rng(0, "preflight"), torch.autograd.graph.saved_tensors_hooks(record_saved_map, lambda tensor: tensor):
        terms = compute_losses(detector, criterion, make_dummy_batch(batch_size, side, boxes_per_image=4), "float32")
    sum_losses(terms).backward()
    gradients = [parameter.grad for parameter in detector.parameters() if parameter.grad is not None]
    gradient_norm = torch.nn.utils.get_total_norm(gradients).item()
    optimizer.step()
    lr_factors = [group["lr_factor"] for group in optimizer.param_groups]
    behavior = [count_parameters(detector), gradient_norm, *lr_factors, *(term.item() for term in terms.values())]
    return behavior, sum(saved_bytes.values()) / (batch_size * side**2)


def _run_transforms(settings: Settings, side: int) -> None:
    """Apply the transforms several times, since most have a probability below 1."""
    transforms, rng = build_transforms(settings), np.random.default_rng(0)
    sample = Sample(np.zeros((side, side, 3), np.uint8), np.array([[2, 2, 12, 12, 0]], np.float32))
    for _ in range(10):
        transforms(sample, rng)


def require_planned_precision(job: Job, device: torch.device) -> None:
    """Raise if `device` lacks the precision that `auto` was resolved to, as a Slurm node's GPU can."""
    precision, native_precision = job.settings.precision, select_precision("auto", device)
    if job.is_precision_automatic and PRECISIONS.index(precision) < PRECISIONS.index(native_precision):
        raise SkyablateError(
            f"precision=auto was resolved to {precision} before the job started, which {get_device_name(device)} does "
            f"not support. Repeat the command with precision={native_precision}."
        )


def _require_host_memory(settings: Settings, bytes_per_pixel: float) -> None:
    """Raise if a batch's saved activations alone exceed the machine's memory.

    The figure is extrapolated, because a full-size step on a CPU can take minutes, or make the system kill the process.
    """
    is_half_precision = select_precision(settings.precision, torch.device("cpu")) != "float32"
    required_bytes = bytes_per_pixel * settings.batch_size * settings.sample_side**2 / (2 if is_half_precision else 1)
    if required_bytes > (total_bytes := psutil.virtual_memory().total):
        raise SkyablateError(
            f"batch_size={settings.batch_size} at {settings.sample_side} px needs at least {required_bytes / 1e9:.0f} "
            f"GB, and this machine has {total_bytes / 1e9:.0f} GB of memory. Lower batch_size or resolution."
        )


def _measure_gpu_memory(job: Job, previous: GpuMemory | None) -> GpuMemory:
    """Run a training batch and the largest validation batch at full size, on the GPU with the most free memory."""
    settings = job.settings
    first_index = select_device(settings.device).index
    indices = [first_index] if ":" in settings.device else range(torch.cuda.device_count())
    free_bytes = previous.free_bytes if previous else {index: torch.cuda.mem_get_info(index)[0] for index in indices}
    device = torch.device("cuda", max(indices, key=lambda index: free_bytes.get(index, 0)))
    torch.cuda.set_device(device)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with explain_out_of_memory(settings, device):
        detector, criterion, batch = build_dummy_step(job, settings.batch_size // settings.devices, device)
        sum_losses(compute_losses(detector, criterion, batch, select_precision(settings.precision, device))).backward()
        torch.cuda.empty_cache()
        val_batch_size, size = select_validation_batch(settings, job.scored)
        width, height = (pad_to_stride(length, detector.stride) for length in size)
        with torch.no_grad():
            forward_with_autocast(detector.eval(), batch.images.new_zeros(val_batch_size, height, width, 3), "float32")
    required_bytes = torch.cuda.max_memory_reserved() + STATE_COPY_COUNT * 4 * count_parameters(detector)
    return GpuMemory(max(required_bytes, previous.required_bytes if previous else 0), free_bytes)


def select_validation_batch(settings: Settings, split: Split) -> tuple[int, tuple[int, int]]:
    """Return the validation batch size, and the scaled width and height of the largest image of `split`.

    The batch has about twice the pixels of a training batch, which keeps its memory below that of training.
    """
    preparation = Preprocessor(settings)
    largest_size = max((preparation.compute_output_size(*size) for size in set(split.image_sizes)), key=math.prod)
    pixel_budget = 2 * settings.batch_size * settings.sample_side**2
    return max(pixel_budget // math.prod(largest_size), 1), largest_size


@contextmanager
def explain_out_of_memory(settings: Settings, device: torch.device) -> Iterator[None]:
    """Replace torch's out-of-memory error by one that names the keys to change."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise SkyablateError(
            f"batch_size={settings.batch_size} at {settings.input_size_label} does not fit into the free memory of "
            f"{device} ({get_device_name(device)}). Lower batch_size or resolution; schedule.images_per_update keeps "
            "the size of an update."
        ) from error


def build_dummy_step(
    job: Job, batch_size: int, device: torch.device, max_side: int = MAX_INPUT_SIZE
) -> tuple[Detector, Criterion, Batch]:
    """Return the job's untrained detector, its criterion and a random batch of its input size, all on `device`."""
    job.select_code()
    detector, criterion = build_detector(job.settings, len(job.train.classes)), build_criterion(job.settings)
    collect_modules(detector, criterion).to(device)
    side = min(compute_input_size(job.settings, detector.stride), max_side)
    return detector, criterion, make_dummy_batch(batch_size, side, BOXES_PER_IMAGE, device)
