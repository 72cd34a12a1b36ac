"""The result of a prediction, and the image that it refers to."""

import io
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np
from PIL import Image

from skyablate.errors import SkyablateError
from skyablate.inference.visualizer import Visualizer
from skyablate.records import Detections, Pixels

if TYPE_CHECKING:
    import supervision

MAX_RETAINED_BYTES, MAX_RETAINED_IMAGES = 256 << 20, 1024
MAX_DISPLAY_SIDE = 1600


class RetainedImage:
    """A result's pixels. Only the newest stay in memory, so a list of a video's results does not hold the video.

    `reload` decodes them again, and is None for an image that came from no file. A pickled copy is empty.
    """

    _byte_counts: ClassVar[WeakKeyDictionary["RetainedImage", int]] = WeakKeyDictionary()  # oldest first
    _lock = threading.Lock()

    def __init__(self, pixels: Pixels | None = None, reload: Callable[[], Pixels] | None = None) -> None:
        self.pixels, self.reload = pixels, reload
        if pixels is None:
            return
        with self._lock:
            counts = self._byte_counts
            counts[self] = pixels.nbytes
            images = list(counts)
            total = sum(counts.values())
            for index, image in enumerate(images[:-1]):
                if total <= MAX_RETAINED_BYTES and len(images) - index <= MAX_RETAINED_IMAGES:
                    break
                total -= counts.pop(image)
                image.pixels = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def read_pixels(self) -> Pixels:
        if (pixels := self.pixels) is not None:
            return pixels
        if self.reload is None:
            raise SkyablateError("This result no longer holds its image. Use `model.draw(image, result)`.")
        return self.reload()


@dataclass(frozen=True, repr=False)
class Found(Detections):
    """One image's detections, by descending score. Boxes are xyxy, in pixels of the upright image."""

    names: tuple[str, ...]  # the class name of each box
    source: Path | None = None  # the image or video file
    frame: int | None = None  # the index in the video, from 0
    time: float | None = None  # seconds since the video's first frame
    size: tuple[int, int] | None = None  # the image's width and height
    _image: RetainedImage = field(default_factory=RetainedImage, compare=False)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in Counter(self.names).most_common()) or "no detections"
        frame = "" if self.frame is None else f", frame {self.frame}"
        return f"<Found {counts}{f' in {self.source}{frame}' if self.source else ''}>"

    @property
    def image(self) -> Pixels:
        """The uint8 RGB image (height, width, 3)."""
        return self._image.read_pixels()

    def plot(self, max_side: int | None = None) -> Image.Image:
        """Return a copy of the image with the boxes. It is first reduced to `max_side`, so outlines stay sharp."""
        image = Image.fromarray(self.image)
        width, height = self.size or image.size
        if max_side:
            image.thumbnail((max_side, max_side))
        boxes, pixels = self.boxes * np.tile(np.divide(image.size, (width, height)), 2), np.array(image)
        name_by_label = dict(zip(self.labels.tolist(), self.names, strict=True))
        class_names = [name_by_label.get(label, "") for label in range(max(name_by_label, default=0) + 1)]
        Visualizer(class_names).draw_detections(pixels, Detections(boxes, self.scores, self.labels))
        return Image.fromarray(pixels)

    def to_supervision(self) -> "supervision.Detections":
        """Return a copy as `supervision.Detections`, with the class names in `data["class_name"]`."""
        try:
            import supervision
        except ModuleNotFoundError:
            raise SkyablateError("`to_supervision` needs the package supervision: pip install supervision") from None
        return supervision.Detections(
            xyxy=self.boxes.astype(np.float32),
            confidence=self.scores.astype(np.float32),
            class_id=self.labels.copy(),
            data={"class_name": np.array(self.names, str)},
        )

    def _repr_jpeg_(self) -> bytes | None:
        """Return the picture that a notebook displays. With None, it displays `repr` instead."""
        try:
            image = self.plot(MAX_DISPLAY_SIDE)
        except SkyablateError:
            return None
        image.save(buffer := io.BytesIO(), "JPEG", quality=92, subsampling=0)  # subsampling blurs 1 px outlines
        return buffer.getvalue()
