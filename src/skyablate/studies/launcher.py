"""Wraps Hydra's launchers with safe defaults, device slots for concurrent jobs, and Slurm's requeueing."""

import itertools
import re
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import psutil
from filelock import FileLock, Timeout
from hydra.types import RunMode

from skyablate.config.composer import initialize_hydra
from skyablate.config.overrides import get_override_key, normalize_override, quote_value
from skyablate.errors import SkyablateError, collapse_whitespace
from skyablate.runs.job import GpuMemory, Job
from skyablate.utils.processes import count_usable_cores

DEFAULT_OVERRIDES = {
    "basic": [],
    # By default joblib runs one job per core, all on the same GPU.
    "joblib": ["hydra.launcher.n_jobs=2"],
    # By default submitit requests one CPU, and does not requeue a job after its time limit of one hour.
    "submitit_slurm": [
        "hydra.launcher.max_num_timeout=1000",
        "hydra.launcher.timeout_min=240",
        "hydra.launcher.cpus_per_task=8",
    ],
}
N_JOBS_KEY = "hydra.launcher.n_jobs"
SLURM_KILL_TIMEOUT_SECONDS = 900
# A process's CUDA context, with the libraries' kernels.
CUDA_CONTEXT_BYTES = 1_000_000_000
# For fragmentation, and for batches with more labels than the preflight's.
MEMORY_MARGIN = 1.25
# The training process and its loader's workers.
MIN_CORES_PER_JOB = 4
HOST_BYTES_PER_JOB = 4_000_000_000


@dataclass(frozen=True)
class Launcher:
    name: str
    overrides: list[str]
    slot_count: int  # the number of concurrent jobs on this machine
    is_default: bool = False  # whether the user has left the number of concurrent jobs to skyablate
    slot_gpus: Sequence[int] = ()  # each slot's GPU index; if empty, GPUs are assigned round-robin

    @classmethod
    def from_overrides(cls, user_overrides: Sequence[str]) -> Self:
        """Create the launcher that the `hydra.*` and `hydra/*` overrides in `user_overrides` select."""
        overrides = [normalize_override(override) for override in user_overrides]
        with initialize_hydra() as hydra:
            config = hydra.compose_config("launch", overrides, RunMode.MULTIRUN).hydra
            name = config.runtime.choices["hydra/launcher"]
            if name not in DEFAULT_OVERRIDES:
                raise SkyablateError(f"hydra/launcher={name} is not supported; use basic, joblib or submitit_slurm.")
            if config.runtime.choices["hydra/sweeper"] != "basic" or config.sweeper.params:
                raise SkyablateError(
                    "jobs are checked before they start, so sweep by key=a,b and not by hydra.sweeper."
                )
            overrides = [*DEFAULT_OVERRIDES[name], *overrides]
            slot_count = hydra.compose_config("launch", overrides, RunMode.MULTIRUN).hydra.launcher.get("n_jobs", 1)
        if slot_count < 1:
            raise SkyablateError(f"{N_JOBS_KEY}={slot_count} must be a positive number of concurrent jobs.")
        user_keys = set(map(get_override_key, user_overrides))
        is_default = "hydra/launcher" not in user_keys or (name == "joblib" and N_JOBS_KEY not in user_keys)
        return cls(name, overrides, slot_count, is_default)

    def with_gpu_slots(self, gpu_indices: Sequence[int]) -> Self:
        """Return a launcher that runs one job at a time for each entry of `gpu_indices`."""
        if len(gpu_indices) == 1 and self.name == "basic":
            return replace(self, slot_gpus=gpu_indices)
        overrides = [*self.overrides, "hydra/launcher=joblib", f"{N_JOBS_KEY}={len(gpu_indices)}"]
        return replace(self, name="joblib", overrides=overrides, slot_count=len(gpu_indices), slot_gpus=gpu_indices)

    def with_gpu_request(self, gpu_count: int) -> Self:
        """Return a launcher that asks Slurm for `gpu_count` GPUs per job, unless the user has asked for GPUs."""
        if any(re.search("gpus|gres", get_override_key(override)) for override in self.overrides):
            return self
        return replace(self, overrides=[*self.overrides, f"hydra.launcher.gpus_per_node={gpu_count}"])

    @property
    def is_slurm(self) -> bool:
        return self.name == "submitit_slurm"

    def run_task(self, task: Any, job_indices: Sequence[int], sweep_directory: Path) -> list[Any]:
        """Call `task` through Hydra once for each of `job_indices`, and return its results."""
        overrides = [f"job={','.join(map(str, job_indices))}", f"hydra.sweep.dir={quote_value(str(sweep_directory))}"]
        overrides += self.overrides
        with initialize_hydra() as hydra:
            try:
                (batch,) = hydra.multirun("launch", task, overrides, with_log_configuration=False)
            except RuntimeError as error:  # a lost joblib worker, or a rejected or canceled Slurm job
                raise SkyablateError(f"hydra/launcher={self.name}: {collapse_whitespace(error)[:600]}") from None
        if self.name == "joblib":
            from joblib.externals.loky import get_reusable_executor

            # A later call from Python would otherwise reuse workers with this call's directory and environment.
            get_reusable_executor(reuse=True).shutdown()
        return [job.return_value for job in batch]


def plan_gpu_slots(jobs: Sequence[Job], memory: GpuMemory) -> list[int]:
    """Return one GPU index for each job that can run at the same time, given the memory and the cores.

    Every GPU with enough memory gets a job before any gets a second. Jobs with `minutes` do not share a GPU, because
    each would then complete fewer steps.
    """
    if (world_size := jobs[0].settings.devices) > 1:
        # Each DDP job takes its own range of consecutive GPUs.
        first_index = min(memory.free_bytes)
        return [first_index + world_size * slot for slot in range(max(len(memory.free_bytes) // world_size, 1))]
    job_bytes = memory.required_bytes * MEMORY_MARGIN + CUDA_CONTEXT_BYTES
    max_jobs_per_gpu = 1 if any(job.settings.minutes for job in jobs) else len(jobs)
    slots_by_gpu = [
        [index] * min(int(free_bytes // job_bytes), max_jobs_per_gpu) for index, free_bytes in memory.free_bytes.items()
    ]
    gpu_indices = [index for indices in itertools.zip_longest(*slots_by_gpu) for index in indices if index is not None]
    # The preflight's step fitted on the GPU with the most free memory, even if the margin does not.
    gpu_indices = gpu_indices or [max(memory.free_bytes, key=memory.free_bytes.__getitem__)]
    core_count = count_usable_cores()
    core_limit = max(core_count // MIN_CORES_PER_JOB, min(len(set(gpu_indices)), core_count // 2))
    host_memory_limit = psutil.virtual_memory().available // HOST_BYTES_PER_JOB
    return gpu_indices[: max(min(len(jobs), core_limit, host_memory_limit), 1)]


@contextmanager
def acquire_device_slot(lock_directory: Path, slot_count: int) -> Iterator[int]:
    """Lock and yield a slot index below `slot_count` that no other job holds. The slot selects the job's GPU."""
    if slot_count == 1:
        yield 0
        return
    for slot in itertools.cycle(range(slot_count)):
        lock = FileLock(lock_directory / f"slot-{slot}.lock")
        with suppress(Timeout):
            lock.acquire(timeout=0.01)
        if lock.is_locked:
            try:
                yield slot
            finally:
                lock.release()
            return


@contextmanager
def wait_for_requeue_on_sigterm() -> Iterator[None]:
    """If the block raises `SkyablateError` after a SIGTERM, sleep until Slurm kills this process.

    Slurm sends SIGTERM to every process of a job that it preempts, and submitit ignores the signal. The terminated
    training process would otherwise be reported as a failure just before the job is requeued.
    """
    sigterm_event = threading.Event()
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: sigterm_event.set())
    try:
        yield
    except SkyablateError:
        time.sleep(1)  # the child may have received its signal first
        if sigterm_event.is_set():
            time.sleep(SLURM_KILL_TIMEOUT_SECONDS)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
