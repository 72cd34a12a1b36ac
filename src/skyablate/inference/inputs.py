"""Expanding the argument of a loaded model into single images: files, video frames, arrays and tensors."""

import os
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from skyablate.errors import SkyablateError
from skyablate.inference.sources import is_video_path, list_media_files
from skyablate.records import Pixels


@dataclass(frozen=True)
class InputImage:
    """One image, not yet decoded. `decode` is None for an image file, which the predictor reads itself."""

    source: Path | None = None
    decode: Callable[[], Pixels] | None = None
    frame: int | None = None
    time: float | None = None
    reload: Callable[[], Pixels] | None = None  # decodes a video frame again, without keeping it in memory


def is_single_image(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        return not (path.is_dir() or is_video_path(path))
    return source.ndim != 4 if _is_array(source) else not isinstance(source, list | tuple) and not is_stream(source)


def is_stream(source: Any) -> bool:
    """Return whether `source` is an iterable of the caller's, such as a generator or a `DataLoader`."""
    is_known_type = isinstance(source, str | bytes | dict | list | tuple) or _is_array(source)
    return not is_known_type and hasattr(source, "__iter__")


def list_inputs(source: Any) -> list[InputImage | Path]:
    """Return the images of `source` in order, and the path of each video. No file is decoded."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if not path.exists():
            raise SkyablateError(f"There is no file or directory {source}.")
        paths = [path / name for name in list_media_files(path, path, warnings.warn)] if path.is_dir() else [path]
        return [path if is_video_path(path) else InputImage(path) for path in paths]
    if is_single_image(source):
        return [InputImage(decode=partial(to_rgb_array, source))]
    return [item for element in source for item in list_inputs(element)]


def expand_videos(inputs: list[InputImage | Path]) -> Generator[InputImage | SkyablateError]:
    """Yield `inputs` with each video replaced by its frames, followed by its error if it is damaged."""
    from skyablate.inference.video import VideoReader  # training and evaluation need not load FFmpeg

    for item in inputs:
        if isinstance(item, InputImage):
            yield item
            continue
        cursor = _VideoCursor(item.absolute())
        try:
            with VideoReader(item) as video:
                for index, (frame, time) in enumerate(video):
                    yield InputImage(item, partial(video.to_rgb, frame), index, time, partial(cursor.read_frame, index))
        except SkyablateError as error:
            yield error
        else:
            if video.decode_error:
                yield SkyablateError(video.decode_error)


class _VideoCursor:
    """Decodes frames of the video `path` by index. Reading in ascending order decodes the video once."""

    def __init__(self, path: Path) -> None:
        self.path, self.lock, self.last_index = path, threading.Lock(), -1
        self.frames: Iterator[InputImage | SkyablateError] = iter(())

    def read_frame(self, index: int) -> Pixels:
        with self.lock:
            if not 0 <= self.last_index < index:
                self.frames = expand_videos([self.path])
            self.last_index = index
            for item in self.frames:
                if isinstance(item, InputImage) and item.decode and item.frame == index:
                    return item.decode()
        raise SkyablateError(f"Frame {index} of {self.path} can no longer be read.")


def to_rgb_array(image: Any) -> Pixels:
    """Convert a PIL image, a uint8 array (height, width[, 1 or 3]) or a tensor (1 or 3, height, width) to RGB."""
    if isinstance(image, Image.Image):
        # Pillow would clip values above 255.
        if image.mode.startswith(("I", "F")):
            raise SkyablateError(f"A PIL image of mode {image.mode} has more than 8 bits. Pass its file path instead.")
        return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    if _is_array(image) and not isinstance(image, np.ndarray):
        image = _convert_tensor(image)
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.size and image.ndim > 1:
        if image.shape[2:] == (3,):
            return image
        if image.shape[2:] in ((), (1,)):
            return np.dstack([image] * 3)
    actual = f"{image.dtype} of shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
    raise SkyablateError(
        "An image must be a path, a PIL image, a uint8 RGB array (height, width, 3) or a tensor (3, height, width), "
        f"not {actual}."
    )


def _convert_tensor(tensor: Any) -> np.ndarray:
    if tensor.ndim != 3 or tensor.shape[0] not in (1, 3) or not tensor.numel():
        raise SkyablateError(f"An image tensor must have the shape (3, height, width), not {tuple(tensor.shape)}.")
    if tensor.is_floating_point():
        tensor = (tensor.detach().float() * 255).round()
        low, high = tensor.min().item(), tensor.max().item()
        if not 0 <= low <= high <= 255:
            raise SkyablateError(
                f"A float image tensor must be from 0 to 1, not from {low / 255:.3g} to {high / 255:.3g}. "
                "Do not normalize it by a mean and a standard deviation."
            )
        tensor = tensor.byte()
    return tensor.permute(1, 2, 0).contiguous().cpu().numpy()


def _is_array(value: Any) -> bool:
    """Return whether `value` is an array or a tensor. An exported model must not import torch to find out."""
    return isinstance(value, np.ndarray) or ("torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor))
