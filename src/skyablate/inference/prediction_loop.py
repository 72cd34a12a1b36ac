"""`skyablate predict`: streams images and video through a predictor, into annotated copies and `detections.json`."""

import json
import os
import time
from collections.abc import Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import av
import cv2
import numpy as np

from skyablate.data.decoding import decode_image
from skyablate.data.images import is_tiff, read_upright_size
from skyablate.data.preprocessing import Preprocessor
from skyablate.data.readers.paths import read_predictions_manifest
from skyablate.data.sidecars import can_have_georeferencing
from skyablate.errors import SkyablateError
from skyablate.inference.geojson import GEOJSON_FILE, RasterFeatures, locate_detections, write_geojson
from skyablate.inference.label_writers import LabeledImage, list_label_files, write_frame, write_labels
from skyablate.inference.large_images import MAX_DOWNSCALE_FACTOR, detect_in_file, select_tiling
from skyablate.inference.loading import ModelSource
from skyablate.inference.predictor import Predictor
from skyablate.inference.sources import DETECTIONS_FILE, Source, choose_partial_directory, register_outputs
from skyablate.inference.tile_merging import drop_empty_boxes
from skyablate.inference.tiling import Tiling
from skyablate.inference.video import VideoReader, open_video_writer, to_yuv_frame
from skyablate.records import Detections, Pixels
from skyablate.utils.files import atomic_directory, atomic_write
from skyablate.utils.prefetch import map_with_prefetch
from skyablate.utils.progress import Reporter

REPORT_INTERVAL_SECONDS = 0.2
# From this many tiles, an image is processed alone with its tiles in parallel, so that only one is in memory.
MIN_TILES_FOR_PARALLELISM = 16


@dataclass(frozen=True)
class PredictionOptions:
    tiling: Tiling | None = None  # None tiles only the images that need it
    classes: Sequence[str] | None = None  # the names or indices to keep
    label_formats: Sequence[str] = ()  # checked by `check_label_outputs`


class _Task(NamedTuple):
    source: Source
    tiling: Tiling | None
    input_count: int  # the expected number of network inputs: tiles or frames
    frame_count: int = 1
    error: SkyablateError | None = None  # from planning; the loop reports it at the file's turn


def predict_sources(
    model: ModelSource,
    sources: Sequence[Source],
    output_directory: Path,
    options: PredictionOptions,
    reporter: Reporter,
) -> dict[str, Any]:
    """Write the outputs of `sources` and return a summary. An unreadable file is skipped and listed in `problems`.

    The outputs appear in `output_directory` together, and only if the function returns. After an interrupt, the
    finished ones are in the subdirectory from `choose_partial_directory`.
    """
    directory, geojson_path = Path(os.path.abspath(output_directory)), output_directory / GEOJSON_FILE  # noqa: PTH100
    has_previous_geojson = directory / GEOJSON_FILE in read_predictions_manifest(directory)
    if (
        geojson_path.exists()
        and not has_previous_geojson
        and any(can_have_georeferencing(source.path) for source in sources)
    ):
        raise SkyablateError(
            f"{geojson_path} exists and is not an output of `predict`. Move it, or choose another --out."
        )
    preprocessor = Preprocessor(model.settings)
    tasks = [_plan_task(source, options.tiling, preprocessor) for source in sources]
    predictor = Predictor.from_source(model, options.tiling, sum(task.input_count for task in tasks), options.classes)
    if any(source.output_path for source in sources) and (names := ", ".join(predictor.visualizer.unsupported_names)):
        reporter.report_message(
            f"No installed font can render {names}, so class indices are drawn. Noto Sans CJK has Chinese."
        )

    if model.settings.raster.scaling == "legacy" and (source := next(filter(_has_scaled_nodata, sources), None)):
        reporter.report_message(
            f"This model scales the nodata of {source.name} like other values, as raster.scaling=legacy does. "
            "Add raster.scaling=robust to keep the contrast."
        )

    obsolete_files = [file for name in options.label_formats for file in list_label_files(output_directory / name)]
    with atomic_directory(output_directory, obsolete_files + [geojson_path] * has_previous_geojson) as new_directory:
        staging_directory = Path(os.path.abspath(new_directory))  # noqa: PTH100
        tasks = [task._replace(source=_redirect_output(task.source, directory, staging_directory)) for task in tasks]
        label_directories = [staging_directory / name for name in options.label_formats]
        with (staging_directory / DETECTIONS_FILE).open("w", encoding="utf-8") as file:
            loop = _PredictionLoop(predictor, file, label_directories, reporter)
            try:
                loop.run_tasks(tasks)
            except (KeyboardInterrupt, SystemExit):  # a child process receives an interrupt as SIGTERM
                if loop.frame_count:
                    file.close()
                    _keep_finished_outputs(loop, [task.source for task in tasks], staging_directory, directory)
                raise
        other_names = list(options.label_formats)
        for label_format in options.label_formats:
            write_labels(label_format, staging_directory / label_format, loop.labeled_images, predictor.classes)
        if loop.rasters and (has_previous_geojson or not geojson_path.exists()):
            write_geojson(staging_directory / GEOJSON_FILE, loop.rasters, predictor.classes)
            other_names.append(GEOJSON_FILE)
        register_outputs(sources, output_directory, other_names)
    seconds = time.perf_counter() - loop.start_time
    if loop.max_downscale > MAX_DOWNSCALE_FACTOR:
        reporter.report_message(
            f"Images were downscaled up to {loop.max_downscale:.0f} times. --tile keeps small objects."
        )
    tiling = options.tiling or next((task.tiling for task in tasks if task.tiling), None)
    return {
        "tiling": asdict(tiling) if tiling else None,
        "frames": loop.frame_count,
        "detections": loop.detection_count,
        "seconds": seconds,
        "fps": loop.frame_count / seconds,
        "runtime": predictor.backend.runtime,
        "precision": predictor.backend.precision,
        "outputs": [DETECTIONS_FILE, *other_names],
        "problems": loop.errors,
    }


def _keep_finished_outputs(
    loop: "_PredictionLoop", sources: Sequence[Source], staging_directory: Path, output_directory: Path
) -> None:
    """Move the detections and the annotated files that `loop` finished to a new subdirectory of `output_directory`."""
    for source in sources:
        if source.output_path and not source.is_video and source.name not in loop.finished_names:
            source.output_path.unlink(missing_ok=True)  # a worker thread was ahead of the detections file
    for directory in filter(Path.exists, loop.label_directories):
        directory.rename(staging_directory.with_name(directory.name))  # `atomic_directory` deletes it
    register_outputs(sources, staging_directory)
    output_directory.mkdir(exist_ok=True)
    staging_directory.rename(choose_partial_directory(output_directory))


def _plan_task(source: Source, tiling: Tiling | None, preprocessor: Preprocessor) -> _Task:
    try:
        if source.is_video:
            with VideoReader(source.path) as video:
                return _Task(source, None, video.expected_frame_count, video.expected_frame_count)
        if tiling := select_tiling(source.path, tiling, preprocessor):
            return _Task(source, tiling, len(tiling.compute_windows(*read_upright_size(source.path))) + 1)
    except SkyablateError as error:
        return _Task(source, None, 1, error=SkyablateError(_format_error(source, error)))
    return _Task(source, None, 1)


def _has_scaled_nodata(source: Source) -> bool:
    with suppress(SkyablateError):  # the loop reports the error at the file's turn
        if is_tiff(source.path):
            from skyablate.data.tiff import TiffFile

            with TiffFile(source.path) as file:
                return file.dtype != np.uint8 and file.nodata is not None
    return False


def _redirect_output(source: Source, output_directory: Path, staging_directory: Path) -> Source:
    if source.output_path is None:
        return source
    return replace(source, output_path=staging_directory / source.output_path.relative_to(output_directory))


class _PredictionLoop:
    """Streams the detections to `file`. It collects `rasters`, and `labeled_images` for `label_directories`."""

    def __init__(
        self, predictor: Predictor, file: TextIO, label_directories: Sequence[Path], reporter: Reporter
    ) -> None:
        self.predictor, self.file, self.label_directories = predictor, file, label_directories
        self.finished_names: set[str] = set()
        self.reporter = _ThrottledReporter(reporter)
        self.expected_frame_count, self.frame_count, self.detection_count = 0, 0, 0
        self.errors: list[str] = []
        self.rasters: list[RasterFeatures] = []
        self.labeled_images: list[LabeledImage] = []
        self.start_time = time.perf_counter()
        self.max_downscale = 0.0  # of the images that were not tiled

    def run_tasks(self, tasks: Sequence[_Task]) -> None:
        self.expected_frame_count = sum(task.frame_count for task in tasks)
        self.file.write("[")
        try:
            self._process_tasks(tasks)
        finally:
            self.file.write("\n]\n")

    def _process_tasks(self, tasks: Sequence[_Task]) -> None:
        images = [task for task in tasks if not task.source.is_video]
        for is_alone, group in groupby(
            images, lambda task: task.input_count > MIN_TILES_FOR_PARALLELISM or len(images) == 1
        ):
            if is_alone:
                for task in group:
                    self._record_image(task.source, self._predict_image(task, is_alone=True))
            else:
                self.process_images(list(group))
        for source in (task.source for task in tasks if task.source.is_video):
            self.process_video(source)
        if not self.frame_count:
            raise SkyablateError(" ".join(self.errors[:3]))

    def process_images(self, tasks: Sequence[_Task]) -> None:
        # The extra thread keeps the network busy while another waits for the disk.
        with closing(map_with_prefetch(self._predict_image, tasks, self.predictor.backend.num_streams + 1)) as results:
            for task, result in zip(tasks, results, strict=True):
                self._record_image(task.source, result)

    def process_video(self, source: Source) -> None:
        def process_frame(item: tuple[av.VideoFrame, float]) -> tuple[Any, ...]:
            frame, timestamp = item
            image = video.to_rgb(frame)
            jpeg = _encode_image(image.copy(), ".jpg").tobytes() if self.label_directories else None
            detections, size = self._detect_and_draw(source, image), (image.shape[1], image.shape[0])
            annotated_frame = to_yuv_frame(image) if source.output_path else None
            return detections, annotated_frame, timestamp, video.get_pixel_aspect(frame), jpeg, size

        try:
            with (
                VideoReader(source.path) as video,
                open_video_writer(source.output_path, video.fps) if source.output_path else nullcontext() as writer,
                closing(map_with_prefetch(process_frame, video, self.predictor.backend.num_streams)) as results,
            ):
                for index, (detections, annotated_frame, timestamp, pixel_aspect, jpeg, size) in enumerate(results):
                    if writer:
                        writer.write(annotated_frame, timestamp, pixel_aspect)
                    frame_fields = {"image": source.name, "frame": index, "time": round(timestamp, 4)}
                    self._write_detections(frame_fields, detections)
                    if jpeg:
                        frame_source = write_frame(self.label_directories, source, index, jpeg)
                        self.labeled_images.append(LabeledImage(frame_source, size, detections))
        except SkyablateError as error:
            self.errors.append(_format_error(source, error))
        else:
            if video.decode_error:
                self.errors.append(video.decode_error)

    def _predict_image(self, task: _Task, is_alone: bool = False) -> LabeledImage | SkyablateError:
        """Detect objects in the file of `task`, and write its annotated copy."""
        if task.error:
            return task.error
        source, backend, preprocessor = task.source, self.predictor.backend, self.predictor.preprocessor
        try:
            if tiling := task.tiling:
                reporter, num_workers = (self.reporter, backend.num_streams) if is_alone else (None, 0)
                detections, size, image = detect_in_file(
                    backend, preprocessor, source.path, tiling, reporter, num_workers, bool(source.output_path)
                )
                if source.output_path and image is not None:
                    boxes = detections.boxes * np.tile(np.divide(image.shape[1::-1], size), 2)
                    self.predictor.visualizer.draw_detections(image, replace(detections, boxes=boxes))
            else:
                image = decode_image(source.path, preprocessor.raster)
                detections, size = self._detect_and_draw(source, image), (image.shape[1], image.shape[0])
            if source.output_path and image is not None:
                _save_image(image, source.output_path)
        except SkyablateError as error:
            return SkyablateError(_format_error(source, error))  # without the traceback, which holds the pixels
        return LabeledImage(source, size, detections)

    def _record_image(self, source: Source, result: LabeledImage | SkyablateError) -> None:
        if isinstance(result, SkyablateError):
            self.errors.append(str(result))
            return
        self._write_detections({"image": source.name}, result.detections)
        if self.label_directories:
            self.labeled_images.append(result)
        try:
            features = locate_detections(source.path, source.name, result.detections)
        except SkyablateError as error:
            self.errors.append(str(error))
            return
        if isinstance(features, str):
            self.reporter.report_message(features)
        elif features:
            self.rasters.append(features)

    def _detect_and_draw(self, source: Source, image: Pixels) -> Detections:
        """Return the detections of `image`, and draw them on it in place if `source` has an `output_path`."""
        detections = drop_empty_boxes(self.predictor.detect_objects(image))
        if source.output_path:
            self.predictor.visualizer.draw_detections(image, detections, source.is_video)
        height, width = image.shape[:2]
        if not self.predictor.tiling:
            downscale = width / self.predictor.preprocessor.compute_output_size(width, height)[0]
            self.max_downscale = max(self.max_downscale, downscale)
        return detections

    def _write_detections(self, frame_fields: dict[str, Any], detections: Detections) -> None:
        scores, boxes = detections.scores.round(5).tolist(), detections.boxes.round(2).tolist()
        rows = [
            json.dumps({**frame_fields, "class": self.predictor.classes[label], "score": score, "box": box})
            for label, score, box in zip(detections.labels.tolist(), scores, boxes, strict=True)
        ]
        if rows:  # in one write, so that an interrupt leaves no frame incomplete
            self.file.write((",\n" if self.detection_count else "\n") + ",\n".join(rows))
        self.finished_names.add(frame_fields["image"])
        self.detection_count += len(rows)
        self.frame_count += 1
        rate = f"{self.frame_count / (time.perf_counter() - self.start_time):.3g} frames/s"
        total = max(self.expected_frame_count, self.frame_count)
        self.reporter.report_progress("Predicting", self.frame_count, total, rate)


class _ThrottledReporter(Reporter):
    """Passes at most one progress report per `REPORT_INTERVAL_SECONDS` on to `reporter`."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter, self.report_time = reporter, time.perf_counter()

    def report_progress(self, stage: str, completed: int, total: int, detail: str = "") -> None:
        if (now := time.perf_counter()) - self.report_time > REPORT_INTERVAL_SECONDS:
            self.report_time = now
            self.reporter.report_progress(stage, completed, total, detail)

    def report_message(self, message: str) -> None:
        self.reporter.report_message(message)


def _format_error(source: Source, error: SkyablateError) -> str:
    return str(error) if str(source.path) in str(error) else f"{source.path}: {error}"


def _save_image(image: Pixels, path: Path) -> None:
    """Write the RGB `image` to `path`. It is converted to BGR in place."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(_encode_image(image, path.suffix).data)


def _encode_image(image: Pixels, suffix: str) -> np.ndarray:
    """Return the bytes of the RGB `image` in the format of `suffix`. It is converted to BGR in place."""
    is_encoded, content = cv2.imencode(suffix.lower(), cv2.cvtColor(image, cv2.COLOR_RGB2BGR, dst=image))
    if not is_encoded:
        raise SkyablateError(f"The annotated image cannot be encoded as {suffix}.")
    return content
