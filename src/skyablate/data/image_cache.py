"""Cache a split's decoded and resized images in one file, which every run and loader worker memory-maps."""

import hashlib
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from filelock import FileLock

from skyablate.data.decoding import decode_image
from skyablate.data.images import describe_conversion, describe_images
from skyablate.data.preprocessing import Preprocessor
from skyablate.errors import SkyablateError
from skyablate.records import ImageFile, Pixels, Split
from skyablate.utils.files import atomic_write, get_cache_directory, remove_temporary_files
from skyablate.utils.processes import count_decoding_threads
from skyablate.utils.progress import Reporter


class ResizedImageCache:
    """`cache[index]` is the output of `preprocessor` for that image of `split`: a read-only (H, W, 3) RGB array."""

    def __init__(self, split: Split, preprocessor: Preprocessor, reporter: Reporter | None = None) -> None:
        files = [record.image for record in split.records]
        self.sizes = np.array([preprocessor.compute_output_size(*file.size) for file in files])
        self.scale_factors = self.sizes / split.image_sizes
        self._offsets = np.concatenate([[0], np.cumsum(self.sizes.prod(axis=1) * 3)])
        key = preprocessor.cache_key + describe_conversion(files, preprocessor.raster)
        digest = hashlib.sha256(" ".join([key, *(file.digest for file in files)]).encode())
        self.path = get_cache_directory() / "pixels" / f"{digest.hexdigest()[:20]}-{preprocessor.longer_side}.rgb"
        self._memmap: Pixels | None = None
        if not self._is_complete():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock")):
                if not self._is_complete():
                    _require_unchanged_files(files)
                    self._write_images(files, preprocessor, f"Caching {split.name} images", reporter or Reporter())

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> Pixels:
        if self._memmap is None:
            self._memmap = np.asarray(np.memmap(self.path, np.uint8, mode="r"))
        width, height = self.sizes[index]
        return self._memmap[self._offsets[index] : self._offsets[index + 1]].reshape(height, width, 3)

    def __getstate__(self) -> dict[str, object]:
        # Pickling the memory map would copy the whole file into each worker.
        return {**self.__dict__, "_memmap": None}

    def _is_complete(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size == self._offsets[-1]

    def _write_images(self, files: list[ImageFile], preprocessor: Preprocessor, stage: str, reporter: Reporter) -> None:
        remove_temporary_files(self.path.parent, name_pattern=self.path.name)
        _require_disk_space(self.path.parent, int(self._offsets[-1]))
        thread_count = count_decoding_threads()
        chunk_size = 8 * thread_count  # bounds the decoded images that wait in memory for a slow disk
        with atomic_write(self.path) as path, path.open("wb") as output, ThreadPoolExecutor(thread_count) as pool:
            for start in range(0, len(files), chunk_size):
                chunk = files[start : start + chunk_size]
                output.writelines(pool.map(lambda file: _load_image(file, preprocessor).data, chunk))
                reporter.report_progress(stage, start + len(chunk), len(files))


def _load_image(file: ImageFile, preprocessor: Preprocessor) -> Pixels:
    image = decode_image(file.path, preprocessor.raster)
    if (size := image.shape[1::-1]) != file.size:
        raise SkyablateError(f"{file.path} decodes to size {size}, but its header states {file.size}. Re-encode it.")
    return preprocessor(image)


def _require_unchanged_files(files: Sequence[ImageFile]) -> None:
    """Raise if a digest is stale. The digests name the cache file, which a job may write long after planning."""
    for planned_file, current_file in zip(files, describe_images([file.path for file in files]), strict=True):
        if planned_file.digest != current_file.digest:
            raise SkyablateError(f"{planned_file.path} changed after the command started. Run the command again.")


def _require_disk_space(directory: Path, required_bytes: int) -> None:
    if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
        raise SkyablateError(
            f"the image cache needs {required_bytes / 1e9:.1f} GB in {directory}, which has {free_bytes / 1e9:.1f} GB "
            "free. Set SKYABLATE_CACHE to a directory on a larger disk."
        )
