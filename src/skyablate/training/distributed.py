"""The device, threads and DDP rank of one training process."""

import os
import socket
from dataclasses import dataclass
from typing import Any

import cv2
import torch
from pytorch_lightning.strategies import DDPStrategy
from torch import distributed, nn

from skyablate.config.schema import Settings
from skyablate.runs.job import ProcessPlacement
from skyablate.utils.device import configure_backends, require_devices, select_device, select_num_workers
from skyablate.utils.processes import count_usable_cores


@dataclass(frozen=True)
class DistributedContext:
    rank: int
    devices: list[torch.device]  # by rank
    num_workers: int  # of this rank's data loader

    @property
    def world_size(self) -> int:
        return len(self.devices)

    @property
    def device(self) -> torch.device:
        return self.devices[self.rank]

    @property
    def is_global_zero(self) -> bool:
        """Whether this is the rank that writes files and reports progress."""
        return self.rank == 0

    def get_trainer_arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {
            "accelerator": self.device.type,
            "devices": [device.index for device in self.devices] if self.device.type == "cuda" else self.world_size,
        }
        if self.world_size > 1:
            # Some parameters get no gradient: a head's class branch with one class, or any in a user's part.
            arguments["strategy"] = DDPStrategy(broadcast_buffers=False, find_unused_parameters=True)
        return arguments

    def convert_sync_batchnorm(self, model: nn.Module) -> None:
        """Make the batch norms of `model` span all ranks, in place. torch has no such norm for CPUs."""
        if self.world_size > 1 and self.device.type == "cuda":
            from skyablate.models.backbones.timm_norms import synchronize_batch_norms

            synchronize_batch_norms(model)


def broadcast_buffers(model: nn.Module) -> None:
    """Give every rank the buffers of rank 0, whose batch norm statistics are the ones that are stored."""
    if distributed.is_initialized():
        for buffer in model.buffers():
            distributed.broadcast(buffer, src=0)


def init_distributed(settings: Settings, placement: ProcessPlacement) -> DistributedContext:
    """Select this rank's device and thread count, and call `init_process_group` if `settings.devices > 1`."""
    requested_device = settings.device if placement.gpu_index is None else f"cuda:{placement.gpu_index}"
    first_offset = placement.slot * settings.devices if placement.gpu_index is None else 0
    require_devices(requested_device, settings.devices)
    devices = [select_device(requested_device, first_offset + rank) for rank in range(settings.devices)]
    core_count = max(count_usable_cores() // (placement.slot_count * settings.devices), 1)
    context = DistributedContext(placement.rank, devices, select_num_workers(settings.workers, devices[0], core_count))
    if context.device.type == "cuda":
        torch.cuda.set_device(context.device)
        # The cores belong to the loader's workers, and idle OpenMP threads would spin on them.
        core_count = 1
    torch.set_num_threads(min(torch.get_num_threads(), core_count))
    # OpenCV's threads would compete with torch's, for images too small to gain from them.
    cv2.setNumThreads(0)
    configure_backends()

    os.environ.pop("LOCAL_RANK", None)
    if context.world_size > 1:
        # With LOCAL_RANK set, Lightning does not launch the command again for each rank.
        os.environ["LOCAL_RANK"] = str(context.rank)
        # All ranks are on one machine, so they rendezvous in a file and communicate over the loopback interface.
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, socket.if_indextoname(1))
        store = distributed.FileStore(placement.rendezvous_file, context.world_size)
        backend = "nccl" if context.device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, store=store, rank=context.rank, world_size=context.world_size)
    return context
