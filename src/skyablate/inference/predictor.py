"""`skyablate.load` and the predictor that it returns, which turns images and videos into detections."""

import copy
import os
import tempfile
import warnings
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from PIL import Image

from skyablate.config.schema import MAX_INPUT_SIZE, Settings
from skyablate.data.decoding import decode_image
from skyablate.data.preprocessing import Preprocessor, group_by_padded_shape
from skyablate.errors import SkyablateError
from skyablate.inference.backends.base import InferenceBackend
from skyablate.inference.class_filter import ClassFilterBackend, ClassSelection, resolve_class_indices
from skyablate.inference.inputs import InputImage, expand_videos, is_single_image, is_stream, list_inputs, to_rgb_array
from skyablate.inference.large_images import detect_in_file, select_tiling
from skyablate.inference.loading import ModelSource, load_backend, resolve_for_prediction
from skyablate.inference.results import Found, RetainedImage
from skyablate.inference.tile_merging import drop_empty_boxes
from skyablate.inference.tiling import Tiling, detect_in_tiles
from skyablate.inference.visualizer import Visualizer
from skyablate.records import Detections, Pixels
from skyablate.utils.prefetch import map_with_prefetch
from skyablate.utils.processes import disable_telemetry

if TYPE_CHECKING:
    from torch import nn

ImageInput = str | os.PathLike[str] | Image.Image | np.ndarray

BATCH_SIZE = 8  # for a backend that prefers batches
# Tracing and verifying cost about as much time as ONNX Runtime saves on this many images.
MIN_IMAGES_FOR_TRACING = 50
# A user's module may have data-dependent branches, which tracing would freeze without the verification failing.
TRACEABLE_PACKAGES = {"skyablate", "torch", "timm"}


class Predictor:
    """Preprocesses images and runs `backend` on them, optionally in tiles. It is thread-safe."""

    def __init__(
        self, backend: InferenceBackend, classes: tuple[str, ...], settings: Settings, tiling: Tiling | None = None
    ) -> None:
        self.backend, self.classes, self.tiling = backend, classes, tiling
        self.preprocessor, self.visualizer = Preprocessor(settings), Visualizer(classes)
        self._source: ModelSource | None = None

    @classmethod
    def from_source(
        cls,
        source: ModelSource,
        tiling: Tiling | None = None,
        image_count: int = 1,
        classes: ClassSelection | None = None,
    ) -> Self:
        """Load `source` with the backend that is fastest for `image_count` images. It detects only `classes`."""
        backend, class_names = load_backend(source, source.settings.precision, image_count)
        class_indices = None if classes is None else resolve_class_indices(classes, class_names)
        if not source.card:
            backend = accelerate_backend(backend, source, class_names, image_count)
        if class_indices:
            backend = ClassFilterBackend(backend, class_indices)
        predictor = cls(backend, class_names, source.settings, tiling)
        predictor._source = source
        return predictor

    @cached_property
    def module(self) -> "nn.Module":
        """The float32 `Detector` in eval mode. It replaces the backend's fused copy, so hooks and edits take effect."""
        from skyablate.inference.detector_loading import load_source_detector

        assert self._source is not None
        detector, _ = load_source_detector(self._source)
        backend: Any = self._get_unfiltered_backend()
        backend.network = detector
        return detector

    def __call__(self, source: Any, **options: Any) -> Any:
        """Return the `Found` of one image, or else the iterator of `predict`, whose `options` it takes."""
        results = self.predict(source, **options)
        if not is_single_image(source):
            return results
        with closing(results):
            return next(results, None)

    def predict(
        self,
        source: Any,
        *,
        confidence: float | None = None,
        classes: ClassSelection | None = None,
        skip_unreadable: bool = False,
    ) -> Generator[Found]:
        """Lazily yield a result for each image and video frame of `source`, in order.

        `source` is an image, a video, a directory, a batch, or any iterable of these. `confidence` and `classes`
        replace the arguments of `load`. An unreadable file raises at its turn, or warns with `skip_unreadable`.
        """
        predictor = self._apply_options(confidence, classes)
        if is_stream(source):
            # No read-ahead: a camera may block, or reuse its buffer for the next frame.
            return predictor._generate_results(map(list_inputs, source), skip_unreadable)
        if not (inputs := list_inputs(source)):
            raise SkyablateError("`source` is empty.")
        return predictor._generate_results([inputs], skip_unreadable)

    def detect_objects(self, image: Pixels) -> Detections:
        """Return the backend's detections for the RGB `image`. An image that fits in one tile is not tiled."""
        height, width = image.shape[:2]
        if self.tiling and max(width, height) > self.tiling.size:
            return detect_in_tiles(self.backend, self.preprocessor, image, self.tiling)
        return self.backend([self.resize_image(image)], [(width, height)])[0]

    def draw(self, image: ImageInput, found: Found) -> Image.Image:
        """Return a copy of `image` with the boxes of `found`."""
        pixels = np.array(
            self.read_image(Path(image)) if isinstance(image, str | os.PathLike) else to_rgb_array(image), order="C"
        )
        self.visualizer.draw_detections(pixels, found)
        return Image.fromarray(pixels)

    def read_image(self, path: Path) -> Pixels:
        """Decode the image file `path` to RGB (height, width, 3)."""
        return decode_image(path, self.preprocessor.raster)

    def _get_unfiltered_backend(self) -> InferenceBackend:
        return self.backend.backend if isinstance(self.backend, ClassFilterBackend) else self.backend

    def _apply_options(self, confidence: float | None, classes: ClassSelection | None) -> Self:
        """Return a shallow copy with these options, since other threads may be using this predictor."""
        predictor, backend = copy.copy(self), self._get_unfiltered_backend()
        if confidence is not None:
            if not 0 <= confidence <= 1:
                raise SkyablateError(f"`confidence` must be from 0 to 1, not {confidence}.")
            backend = copy.copy(backend)
            backend.scoring = backend.scoring.model_copy(update={"min_confidence": confidence})
        if classes is not None:
            backend = ClassFilterBackend(backend, resolve_class_indices(classes, self.classes))
        elif isinstance(self.backend, ClassFilterBackend):
            backend = ClassFilterBackend(backend, self.backend.class_indices)
        predictor.backend = backend
        return predictor

    def _generate_results(self, groups: Iterable[list[InputImage | Path]], skip_unreadable: bool) -> Generator[Found]:
        for inputs in groups:
            with closing(self._predict_inputs(inputs)) as results:
                for result in results:
                    if isinstance(result, Found):
                        yield result
                    elif skip_unreadable:
                        warnings.warn(str(result), stacklevel=2)
                    else:
                        raise result

    def _predict_inputs(self, inputs: list[InputImage | Path]) -> Generator[Found | SkyablateError]:
        if len(inputs) == 1 and isinstance(inputs[0], InputImage):  # in the caller's thread, for latency
            yield from self._predict_batch([inputs[0]])
            return
        batch_size = BATCH_SIZE if self.backend.prefers_batches and not self.tiling else 1
        with closing(expand_videos(inputs)) as items:
            batches = iter(lambda: list(islice(items, batch_size)), [])
            # The extra thread keeps the network busy while another decodes.
            with closing(map_with_prefetch(self._predict_batch, batches, self.backend.num_streams + 1)) as results:
                for batch_results in results:
                    yield from batch_results

    def _predict_batch(self, items: Sequence[InputImage | SkyablateError]) -> list[Found | SkyablateError]:
        """Return the result or the error of each of `items`. Those of one padded shape share a forward pass."""
        results: dict[int, Found | SkyablateError] = {}
        pending: list[tuple[int, InputImage, Pixels, Pixels]] = []
        for index, item in enumerate(items):
            if isinstance(item, SkyablateError):
                results[index] = item
                continue
            try:
                path = Path(str(item.source))
                if not item.decode and (tiling := select_tiling(path, self.tiling, self.preprocessor)):
                    results[index] = self._predict_tiled_file(item, path, tiling)
                    continue
                image = item.decode() if item.decode else self.read_image(path)
                if len(items) == 1:
                    results[index] = self._make_result(item, image, self.detect_objects(image))
                else:
                    pending.append((index, item, image, self.resize_image(image)))
            except SkyablateError as error:
                results[index] = error
        sizes = [resized.shape[1::-1] for *_, resized in pending]
        for group in group_by_padded_shape(sizes, self.backend.stride, len(items)):
            indices, inputs, images, resized_images = zip(*(pending[index] for index in group), strict=True)
            detections = self.backend(resized_images, [image.shape[1::-1] for image in images])
            results.update(zip(indices, map(self._make_result, inputs, images, detections), strict=True))
        return [results[index] for index in range(len(items))]

    def _predict_tiled_file(self, item: InputImage, path: Path, tiling: Tiling) -> Found:
        """Return the result of a file that is tiled. Its image is a reduced copy if the file is a large TIFF."""
        detections, size, preview = detect_in_file(self.backend, self.preprocessor, path, tiling)
        assert preview is not None
        result = self._make_result(item, preview, detections)
        return result if result.size == size else replace(result, size=size, _image=RetainedImage(preview))

    def resize_image(self, image: Pixels) -> Pixels:
        """Preprocess the RGB `image` and resize it to the input size, without padding."""
        height, width = image.shape[:2]
        if max(self.preprocessor.compute_output_size(width, height)) > MAX_INPUT_SIZE:
            raise SkyablateError(f"{width}x{height} px exceeds the input limit of {MAX_INPUT_SIZE} px. Use --tile.")
        return self.preprocessor(image)

    def _make_result(self, item: InputImage, image: Pixels, detections: Detections) -> Found:
        detections = drop_empty_boxes(detections)
        boxes, scores, labels = detections.boxes, detections.scores, detections.labels
        names, size = tuple(self.classes[label] for label in labels), (image.shape[1], image.shape[0])
        reload = partial(self.read_image, item.source.absolute()) if item.source and not item.decode else item.reload
        retained_image = RetainedImage(image, reload)
        return Found(boxes, scores, labels, names, item.source, item.frame, item.time, size, retained_image)


def load(
    model: str | os.PathLike[str],
    *overrides: str,
    confidence: float | None = None,
    classes: ClassSelection | None = None,
    tile: int | None = None,
    tile_overlap: float = Tiling.overlap,
    store: str | os.PathLike[str] = "runs",
) -> Predictor:
    """Load a run (by directory or id), an exported model or a YOLO `.pt` file.

    The arguments are those of `skyablate predict`. An example of an override is "resolution=1504".
    """
    disable_telemetry()
    source = resolve_for_prediction(os.fspath(model), Path(store), overrides, confidence, in_process=True)
    return Predictor.from_source(source, None if tile is None else Tiling(tile, tile_overlap), classes=classes)


def accelerate_backend(
    backend: InferenceBackend, source: ModelSource, class_names: tuple[str, ...], image_count: int
) -> InferenceBackend:
    """Convert a torch `backend` to ONNX Runtime if that is safe and faster for `image_count` images; else return it.

    In float32 on a CPU, ONNX Runtime needs about two thirds of torch's time.
    """
    from skyablate.inference.backends.torch import TorchBackend

    if (
        image_count >= MIN_IMAGES_FOR_TRACING
        and isinstance(backend, TorchBackend)
        and (backend.device.type, backend.precision) == ("cpu", "float32")
        and {type(module).__module__.partition(".")[0] for module in backend.network.modules()} <= TRACEABLE_PACKAGES
        and all(map(find_spec, ("onnx", "onnxruntime")))
    ):
        from skyablate.inference.export.verify import export_and_verify_onnx, make_export_target

        with tempfile.TemporaryDirectory() as directory, suppress(SkyablateError):
            target = make_export_target(source, class_names, backend.stride, "onnx", Path(directory))
            return export_and_verify_onnx(backend, target, image_count)[1]
    return backend
