"""The training loader: worker processes write images straight into page-locked memory that the trainer shares.

With torch's own collation and `pin_memory`, one thread copies every batch a second time and faults in its pages, which
is slower than a GPU trains these models. It also needs a large `/dev/shm`, which containers often lack.
"""

import math
import mmap
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, count, cycle, islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset

from skyablate.data.datasets import MosaicDataset, collate_targets
from skyablate.structures import Batch

SampleKey = tuple[int, int]  # the epoch and the draw, which together determine a sample

PREFETCH_FACTOR = 2
# Beside the prefetched batches: the one being copied to the device, the one just returned, and one to spare.
EXTRA_BUFFER_COUNT = 3
# Lightning needs a length. `minutes` ends an epoch long before this.
UNBOUNDED_EPOCH_LENGTH = 10**12

_pinned_arrays: list[NDArray[np.uint8]] = []


class EpochSeededSampler:
    """Lists one rank's sample keys for an epoch of `epoch_length` samples, or without end if that is None.

    The ranks alternate, so together they see the batches of a single process. To give them equal counts, up to
    `world_size` - 1 samples occur twice. An epoch that is longer than the dataset reshuffles it for each pass.
    """

    def __init__(self, sample_count: int, epoch_length: int | None, seed: int, rank: int, world_size: int) -> None:
        self.sample_count, self.epoch_length = sample_count, epoch_length or UNBOUNDED_EPOCH_LENGTH
        self.seed, self.rank, self.world_size = seed, rank, world_size

    def __len__(self) -> int:
        return math.ceil(self.epoch_length / self.world_size)

    def iterate_keys(self, epoch: int) -> Iterator[SampleKey]:
        # The last number keeps this generator independent of those of the samples.
        rng = np.random.default_rng([self.seed, epoch, 0, 1])
        offsets = range(0, self.epoch_length, self.sample_count)
        draws = chain.from_iterable((rng.permutation(self.sample_count) + offset).tolist() for offset in offsets)
        rank_draws = islice(cycle(draws), self.rank, len(self) * self.world_size, self.world_size)
        return ((epoch, draw) for draw in rank_draws)


class _BufferWriter(Dataset[tuple[int, list[NDArray[np.float32]]]]):
    """Writes a batch's images into one of `buffers`, and returns that buffer's index with each image's boxes."""

    def __init__(self, dataset: MosaicDataset, buffers: NDArray[np.uint8]) -> None:
        self.dataset, self.buffers = dataset, buffers

    def __getitem__(self, task: tuple[int, list[SampleKey]]) -> tuple[int, list[NDArray[np.float32]]]:
        buffer_index, keys = task
        boxes = []
        for image, key in zip(self.buffers[buffer_index], keys, strict=False):
            image[:], sample_boxes = self.dataset[key]
            boxes.append(sample_boxes)
        return buffer_index, boxes


class SharedBufferLoader:
    """Yields the batches of the epoch that `get_epoch` returns. The workers prefetch across the ends of epochs.

    A batch's images are a view of a ring buffer, and stay valid until two more batches have been requested.
    """

    def __init__(
        self,
        dataset: MosaicDataset,
        sampler: EpochSeededSampler,
        batch_size: int,
        num_workers: int,
        get_epoch: Callable[[], int],
        pin_memory: bool = False,
    ) -> None:
        self.dataset, self.sampler, self.batch_size, self.get_epoch = dataset, sampler, batch_size, get_epoch
        shape = (
            PREFETCH_FACTOR * num_workers + EXTRA_BUFFER_COUNT,
            batch_size,
            dataset.image_size,
            dataset.image_size,
            3,
        )
        self._buffers = np.frombuffer(mmap.mmap(-1, math.prod(shape)), np.uint8).reshape(shape)
        self._needs_pinning = pin_memory
        self._tasks = _TaskStream(sampler, batch_size, len(self._buffers))
        self._loader = DataLoader(
            _BufferWriter(dataset, self._buffers),
            batch_size=None,
            sampler=self._tasks,
            collate_fn=tuple,  # keeps the arrays, since each tensor would be sent through its own shared memory file
            num_workers=num_workers,
            prefetch_factor=PREFETCH_FACTOR if num_workers else None,
            persistent_workers=num_workers > 0,
            # Only forked workers share an anonymous mapping.
            multiprocessing_context="fork" if num_workers else None,
            # Otherwise the loader draws from the global generator, at times that depend on `num_workers`.
            generator=torch.Generator(),
        )
        self._next_position: tuple[int, int] | None = None  # the epoch and batch index that `_results` yields next

    def __len__(self) -> int:
        return math.ceil(len(self.sampler) / self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        epoch = self.get_epoch()
        if self._next_position != (epoch, 0):
            self._tasks.first_epoch, self._next_position = epoch, (epoch, 0)
            self._results = iter(self._loader)
        if self._needs_pinning:
            self._needs_pinning = False
            _pin_memory(self._buffers)
        return self._iterate_batches(epoch)

    def _iterate_batches(self, epoch: int) -> Iterator[Batch]:
        for batch_count in range(1, len(self) + 1):
            buffer_index, boxes = next(self._results)
            self._next_position = (epoch, batch_count) if batch_count < len(self) else (epoch + 1, 0)
            yield Batch(torch.from_numpy(self._buffers[buffer_index, : len(boxes)]), collate_targets(boxes))


class _TaskStream:
    """Yields a buffer index and the sample keys for every batch from `first_epoch` on, without end."""

    def __init__(self, sampler: EpochSeededSampler, batch_size: int, buffer_count: int) -> None:
        self.sampler, self.batch_size, self.buffer_count, self.first_epoch = sampler, batch_size, buffer_count, 0

    def __iter__(self) -> Iterator[tuple[int, list[SampleKey]]]:
        buffer_indices = cycle(range(self.buffer_count))
        for epoch in count(self.first_epoch):
            keys = self.sampler.iterate_keys(epoch)
            while batch_keys := list(islice(keys, self.batch_size)):
                yield next(buffer_indices), batch_keys


def _pin_memory(array: NDArray[np.uint8]) -> None:
    """Page-lock `array` for the rest of the process, if the driver allows it. Otherwise copies are only slower."""
    # The driver would keep copying through the old pages if the mapping were freed and its address reused.
    _pinned_arrays.append(array)
    if int(torch.cuda.cudart().cudaHostRegister(array.ctypes.data, array.nbytes, 0)):
        # The next kernel launch reports the refusal, and thereby clears it.
        with suppress(RuntimeError):
            torch.ones(1, device="cuda")
