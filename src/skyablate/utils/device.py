"""Choosing the device, the precision, the backend flags and the number of loader processes."""

import os
import platform
import re
import shutil
import subprocess
import warnings
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from skyablate.errors import SkyablateError
from skyablate.utils.precision import select_cpu_precision, select_gpu_precision

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "float32": torch.float32}
PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA_VENDOR_ID, DISPLAY_CLASS_PREFIX = "0x10de", "0x03"
# The oldest NVIDIA driver for each major version of CUDA, from the CUDA release notes.
MIN_DRIVER_VERSIONS = {"12": 525, "13": 580}
CUDA_12_REMEDY = (
    "install a CUDA 12.6 build: pip install --force-reinstall torch torchvision "
    "--index-url https://download.pytorch.org/whl/cu126"
)


def select_device(requested: str, offset: int = 0) -> torch.device:
    """Resolve the `device` key. On CUDA, return the GPU `offset` indices after the requested one, cyclically."""
    if requested == "auto":
        requested = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(requested)
    if device.type == "cpu":
        return device
    first_index = device.index or 0
    if first_index >= (device_count := torch.cuda.device_count()):
        raise SkyablateError(f"device={requested}: torch finds {device_count} CUDA devices.")
    device = torch.device("cuda", first_index + offset % (device_count - first_index))
    _require_kernels(device)
    return device


def _require_kernels(device: torch.device) -> None:
    """Raise if this build of torch has neither machine code nor PTX that runs on `device`."""
    major, minor = torch.cuda.get_device_capability(device)
    builds = [re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", name) for name in torch.cuda.get_arch_list()]
    targets = [(build[1], (int(build[2]), int(build[3]))) for build in builds if build]
    if targets and not any(
        capability <= (major, minor) and (kind == "compute" or capability[0] == major) for kind, capability in targets
    ):
        is_too_old = (major, minor) < min(capability for _, capability in targets)
        raise SkyablateError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)} (compute "
            f"capability {major}.{minor}). To use it, {CUDA_12_REMEDY if is_too_old else 'install a newer torch'}\n"
            "To use the CPU instead, set device=cpu."
        )


def require_usable_gpu(requested_device: str) -> None:
    """Raise if the machine has an NVIDIA GPU that torch cannot use, unless the user has asked for the CPU."""
    if requested_device == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    with warnings.catch_warnings(record=True) as torch_warnings:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return
    gpu_name, driver_version = _query_nvidia_smi()
    if not gpu_name and not _has_nvidia_pci_device():
        return
    min_driver_version = MIN_DRIVER_VERSIONS.get((torch.version.cuda or "").partition(".")[0], 0)
    if not torch.version.cuda:
        remedy = "This is a CPU build. Install a CUDA build: pip install --force-reinstall torch torchvision"
    elif not driver_version:
        remedy = "No NVIDIA driver responds. Install it or, in a container, pass the GPU through (--gpus all)."
    elif int(driver_version.partition(".")[0]) < min_driver_version:
        remedy = (
            f"It needs driver {min_driver_version}, and {driver_version} is installed. "
            f"Update the driver, or {CUDA_12_REMEDY}"
        )
    else:
        cause = " ".join(str(warning.message) for warning in torch_warnings)
        remedy = f"{cause} Check CUDA_VISIBLE_DEVICES and the access to /dev/nvidia*.".lstrip()
    raise SkyablateError(
        f"this machine has an {gpu_name or 'NVIDIA GPU'} that torch {torch.__version__} cannot use. {remedy}\n"
        "To train on the CPU instead, set device=cpu."
    )


def _query_nvidia_smi() -> tuple[str | None, str | None]:
    """Return the first GPU's name and the driver's version, or None for both if `nvidia-smi` lists no GPU."""
    if shutil.which("nvidia-smi"):
        with suppress(OSError, subprocess.SubprocessError):
            command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
            output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout
            if match := re.match(r"(.+), (\d[\d.]*)", output):
                return match[1], match[2]
    return None, None


def _has_nvidia_pci_device() -> bool:
    return any(
        vendor_file.read_text().strip() == NVIDIA_VENDOR_ID
        and vendor_file.with_name("class").read_text().startswith(DISPLAY_CLASS_PREFIX)
        for vendor_file in PCI_DEVICES.glob("*/vendor")
    )


def configure_backends() -> None:
    """Set torch's process-wide backend flags. TF32 is off, so that a result labeled float32 is computed in float32."""
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False


def autocast_to(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """Return an autocast context for `precision`, which does nothing for float32."""
    return nullcontext() if precision == "float32" else torch.autocast(device.type, DTYPES[precision])


def require_devices(requested: str, count: int) -> None:
    """Raise unless `count` distinct GPUs are available from the `requested` one on. A CPU serves any count."""
    devices = {select_device(requested, offset) for offset in range(count)}
    if torch.device("cpu") not in devices and len(devices) < count:
        raise SkyablateError(f"devices={count} needs that many GPUs, and device={requested} leaves {len(devices)}.")


def select_precision(requested: str, device: torch.device) -> str:
    """Resolve `auto` to bf16 where that is native, to fp16 on an older GPU with tensor cores, and else to float32."""
    if requested != "auto":
        return requested
    if device.type == "cuda":
        return select_gpu_precision(torch.cuda.get_device_capability(device)[0])
    return select_cpu_precision()


def select_num_workers(requested: int | str, device: torch.device, core_count: int) -> int:
    """Resolve the `workers` key. On a CPU the loader is far faster than the network, so `auto` gives 0."""
    if isinstance(requested, int):
        return requested
    return 0 if device.type == "cpu" else min(core_count - 1, 12)


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"
