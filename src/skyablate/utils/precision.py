"""Resolves `precision=auto` without torch, because the precision is part of a run id and planning must be quick."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

PRECISIONS = ("bf16", "fp16", "float32")  # hardware with one of these has the later ones too
CPU_INFO = Path("/proc/cpuinfo")
# Runs in a child process: after `cuInit`, a process that the calling program forks could not use CUDA.
# The driver applies CUDA_VISIBLE_DEVICES and numbers the GPUs as it does for torch.
GPU_QUERY = """
import ctypes
COMPUTE_CAPABILITY_MAJOR = 75
driver = ctypes.CDLL("libcuda.so.1")
count, device, major = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
driver.cuInit(0)
driver.cuDeviceGetCount(ctypes.byref(count))
for index in range(count.value):
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDeviceGetAttribute(ctypes.byref(major), COMPUTE_CAPABILITY_MAJOR, device)
    print(major.value)
"""


def resolve_auto_precision(device: str, device_count: int, is_slurm: bool) -> str:
    """Return the precision of `precision=auto` for the keys `device` and `devices`.

    The oldest GPU that a job may get decides. A Slurm job's hardware is unknown on the login node, so it gets bf16,
    or float32 on a CPU, and `train_job` refuses a GPU without bf16.
    """
    if is_slurm:
        return "float32" if device == "cpu" else "bf16"
    generations = [] if device == "cpu" else query_gpu_generations(os.environ.get("CUDA_VISIBLE_DEVICES"))
    if index := device.partition(":")[2]:
        generations = generations[int(index) :][:device_count]
    return select_gpu_precision(min(generations)) if generations else select_cpu_precision()


def select_gpu_precision(generation: int) -> str:
    """Return bf16 where it is native, fp16 on older tensor cores, and else float32."""
    return "bf16" if generation >= 8 else "fp16" if generation == 7 else "float32"


@cache
def select_cpu_precision() -> str:
    return "bf16" if CPU_INFO.is_file() and "avx512_bf16" in CPU_INFO.read_text().split() else "float32"


@cache
def query_gpu_generations(visible_devices: str | None) -> list[int]:
    """Return the major compute capability of each visible GPU; none without a driver. The argument keys the cache."""
    process = subprocess.run([sys.executable, "-I", "-S", "-c", GPU_QUERY], capture_output=True, check=False)
    return [int(line) for line in process.stdout.split()]
