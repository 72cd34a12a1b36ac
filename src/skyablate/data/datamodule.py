"""Training and validation batches for Lightning. The training order depends only on the seed and the epoch."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from skyablate.data.datasets import MosaicDataset, collate_targets, scale_labels
from skyablate.data.image_cache import ResizedImageCache
from skyablate.data.loader import EpochSeededSampler, SharedBufferLoader
from skyablate.data.preprocessing import compute_margins, group_by_padded_shape, pad_images
from skyablate.records import Split
from skyablate.structures import Targets


class ValidationBatch(NamedTuple):
    images: Tensor  # (batch, height, width, 3), RGB, uint8, padded to the model's stride
    targets: Targets  # in pixels of the padded images
    indices: list[int]  # of the images in their split
    scaled_sizes: list[list[int]]  # width and height of each image before padding


class ValidationDataset(Dataset[ValidationBatch]):
    """The batches of `split`, without augmentation. Each holds up to `batch_size` images of one padded shape."""

    def __init__(self, split: Split, images: ResizedImageCache, stride: int, batch_size: int) -> None:
        self.split, self.images, self.stride = split, images, stride
        self.batches = list(group_by_padded_shape(images.sizes.tolist(), stride, batch_size))

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, batch_index: int) -> ValidationBatch:
        indices = self.batches[batch_index]
        sizes, boxes = self.images.sizes[indices].tolist(), []
        for index, size in zip(indices, sizes, strict=True):
            boxes.append(scale_labels(self.split.records[index], self.images.scale_factors[index]))
            boxes[-1][:, :4] += np.tile(compute_margins(size, self.stride), 2)
        images = torch.from_numpy(pad_images([self.images[index] for index in indices], self.stride))
        return ValidationBatch(images, collate_targets(boxes), indices, sizes)


class DetectionDataModule(LightningDataModule):
    """`batch_size` and `epoch_length` count the samples of all ranks. Without `epoch_length`, an epoch has no end."""

    def __init__(
        self,
        train_dataset: MosaicDataset,
        val_dataset: ValidationDataset,
        batch_size: int,
        epoch_length: int | None,
        num_workers: int,
        rank: int = 0,
        world_size: int = 1,
        repeat_first_epoch: bool = False,
    ) -> None:
        super().__init__()
        self.train_dataset, self.val_dataset, self.num_workers = train_dataset, val_dataset, num_workers
        self.batch_size, self.rank, self.world_size = batch_size, rank, world_size
        self.sampler = EpochSeededSampler(len(train_dataset), epoch_length, train_dataset.seed, rank, world_size)
        self.repeat_first_epoch, self._resume_epoch = repeat_first_epoch, 0
        self._copy_stream: torch.cuda.Stream | None = None

    def state_dict(self) -> dict[str, int]:
        return {"next_epoch": self._get_epoch() + 1}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self._resume_epoch = state_dict["next_epoch"]

    def _get_epoch(self) -> int:
        if self.repeat_first_epoch:
            return 0
        # On a resume, Lightning starts the loader before it has restored its own epoch count.
        return max(self.trainer.current_epoch if self.trainer else 0, self._resume_epoch)

    def train_dataloader(self) -> SharedBufferLoader:
        pin_memory = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        batch_size = self.batch_size // self.world_size
        return SharedBufferLoader(
            self.train_dataset, self.sampler, batch_size, self.num_workers, self._get_epoch, pin_memory
        )

    def val_dataloader(self) -> DataLoader:
        # Every rank needs the same number of batches, so some repeat. The metric counts each image once.
        batch_count = len(self.val_dataset)
        padded_count = math.ceil(batch_count / self.world_size) * self.world_size
        indices = [index % batch_count for index in range(self.rank, padded_count, self.world_size)]
        return DataLoader(self.val_dataset, batch_size=None, sampler=indices, generator=torch.Generator())

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Copy `batch` out of the loader's buffer. On a GPU, the copy overlaps with the previous step."""
        if device.type == "cpu":
            return batch._replace(images=batch.images.clone())
        self._copy_stream = self._copy_stream or torch.cuda.Stream(device)
        # The loader will reuse the previous batch's buffer, so its copy must be complete.
        self._copy_stream.synchronize()
        with torch.cuda.stream(self._copy_stream):
            tensors = [tensor.to(device, non_blocking=True) for tensor in (*batch.targets, batch.images)]
        compute_stream = torch.cuda.current_stream(device)
        compute_stream.wait_stream(self._copy_stream)
        for tensor in tensors:
            tensor.record_stream(compute_stream)
        return batch._replace(images=tensors[-1], targets=Targets(*tensors[:-1]))
