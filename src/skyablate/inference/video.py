"""Reading video as upright RGB frames, and writing H.264 with the same timestamps."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Self

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from skyablate.errors import SkyablateError
from skyablate.records import Pixels
from skyablate.utils.files import atomic_write

DEFAULT_FPS = Fraction(25)
TIME_BASE = Fraction(1, 90_000)  # seconds
# A playlist with a video suffix must not open other files or URLs.
_OPEN_OPTIONS = {"protocol_whitelist": "file", "format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,asf,flv"}
# FFmpeg's codes for the color matrix and range of OpenCV's conversion to YUV.
_BT601, _LIMITED_RANGE = 6, 1


class VideoReader:
    """Iterates over frames and timestamps. Afterwards, `decode_error` describes any data that was not decoded."""

    def __init__(self, path: Path) -> None:
        try:
            self.container = av.open(f"file:{path}", container_options=_OPEN_OPTIONS)
        except av.FFmpegError as error:
            raise SkyablateError(f"{path} is truncated, corrupt or not a video ({error.strerror}).") from None
        stream = self.container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            self.container.close()
            raise SkyablateError(f"{path} has no decodable video stream.")
        self.path, self.stream, self.decode_error = path, stream, ""
        self.fps = _to_fraction(stream.average_rate or stream.guessed_rate) or DEFAULT_FPS
        self._duration = (self.container.duration or 0) / av.time_base
        self.expected_frame_count = stream.frames or max(round(self._duration * self.fps), 1)
        self._thread_local = threading.local()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.container.close()

    def __iter__(self) -> Iterator[tuple[av.VideoFrame, float]]:
        """Yield each frame with its timestamp in seconds since the first frame. Timestamps strictly increase."""
        start, time = None, -1 / float(self.fps)
        for frame in self._decode_frames():
            if start is None and frame.time is not None:
                start = frame.time
            stored = None if frame.time is None or start is None else frame.time - start
            time = stored if stored is not None and stored > time + 2 * TIME_BASE else time + 1 / float(self.fps)
            yield frame, time

    def to_rgb(self, frame: av.VideoFrame) -> Pixels:
        """Convert `frame` to RGB (height, width, 3), with its display matrix applied. It is thread-safe."""
        if not hasattr(self._thread_local, "reformatter"):
            self._thread_local.reformatter = VideoReformatter()
        pixels = self._thread_local.reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        is_transposed, *flips = _get_orientation(frame)
        if is_transposed:
            pixels = np.asarray(cv2.transpose(pixels))
        for axis in np.flatnonzero(flips):
            pixels = np.asarray(cv2.flip(pixels, int(axis)))
        # An RGB frame still uses the decoder's buffer, which may be the reference for the next frame.
        return pixels.copy() if frame.format.name == "rgb24" else pixels

    def get_pixel_aspect(self, frame: av.VideoFrame) -> Fraction:
        ratio = _to_fraction(self.stream.sample_aspect_ratio) or Fraction(1)
        return 1 / ratio if _get_orientation(frame)[0] else ratio

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        packet_count = corrupt_count = frame_count = 0
        end_time = 0.0  # of any stream, in seconds
        # Frame threading would hide the decoder's errors.
        self.stream.codec_context.thread_type = "SLICE"
        try:
            for packet in self.container.demux():
                if packet.pts is not None:
                    end_time = max(end_time, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.stream_index != self.stream.index:
                    continue
                packet_count += bool(packet.size)
                try:
                    frames = self.stream.decode(packet)
                except av.InvalidDataError:
                    corrupt_count += 1
                    continue
                corrupt_count += packet.is_corrupt or any(frame.is_corrupt for frame in frames)
                frame_count += len(frames)
                yield from frames
        except av.FFmpegError as error:
            self.decode_error = f"{self.path} cannot be read past frame {frame_count:,} ({error.strerror})."
            return
        # An AVI header counts dropped frames that the file does not store.
        if packet_count < self.stream.frames and self.container.format.name != "avi":
            self.decode_error = f"{self.path} is truncated: it has {frame_count:,} of {self.stream.frames:,} frames."
        elif "matroska" in self.container.format.name and self._duration > end_time + 1:
            self.decode_error = f"{self.path} is truncated: it ends after {frame_count:,} frames, at {end_time:.1f} s."
        elif corrupt_count or not frame_count:
            self.decode_error = f"{self.path} is corrupt: {frame_count:,} frames decoded, {corrupt_count:,} invalid."


def _to_fraction(ratio: av.AVRational) -> Fraction:
    return Fraction(ratio.num, ratio.den) if ratio else Fraction(0)


def _get_orientation(frame: av.VideoFrame) -> tuple[bool, bool, bool]:
    """Return whether to transpose `frame`, then flip its rows, then its columns. An angle cannot express mirroring."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, False, False
    # FFmpeg's display.h: (x, y) is displayed at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return (True, b < 0, c < 0) if abs(b) > abs(a) else (False, d < 0, a < 0)


def to_yuv_frame(image: Pixels) -> av.VideoFrame:
    """Convert the RGB `image` to YUV 4:2:0, which needs even sides: an odd side repeats its last row or column."""
    if image.shape[0] % 2 or image.shape[1] % 2:
        image = np.pad(image, [(0, image.shape[0] % 2), (0, image.shape[1] % 2), (0, 0)], mode="edge")
    return av.VideoFrame.from_numpy_buffer(cv2.cvtColor(image, cv2.COLOR_RGB2YUV_I420), "yuv420p")  # type: ignore[arg-type]


class VideoWriter:
    def __init__(self, container: av.container.OutputContainer, fps: Fraction) -> None:
        self.container, self.fps = container, fps
        self.stream: av.VideoStream | None = None

    def write(self, frame: av.VideoFrame, time: float, pixel_aspect: Fraction) -> None:
        """Encode a `frame` from `to_yuv_frame` at `time` seconds, resized to the size of the first frame."""
        if self.stream is None:
            self.stream = self.container.add_stream("libx264", self.fps, {"preset": "ultrafast", "crf": "23"})
            codec = self.stream.codec_context
            codec.width, codec.height, codec.sample_aspect_ratio = frame.width, frame.height, pixel_aspect
            codec.time_base, codec.colorspace, codec.color_range = TIME_BASE, _BT601, _LIMITED_RANGE
        frame.pts, frame.time_base = round(time / TIME_BASE), TIME_BASE
        self.encode_frame(frame)

    def encode_frame(self, frame: av.VideoFrame | None) -> None:
        """Encode and mux `frame`. None flushes the encoder."""
        if self.stream is None:
            raise SkyablateError("No frame could be decoded.")
        for packet in self.stream.encode(frame):
            packet.duration = round(1 / self.fps / TIME_BASE)  # otherwise the last frame has zero duration
            self.container.mux(packet)


@contextmanager
def open_video_writer(path: Path, fps: Fraction) -> Iterator[VideoWriter]:
    with atomic_write(path) as temporary_path, av.open(f"file:{temporary_path}", "w", format="mp4") as container:
        writer = VideoWriter(container, fps)
        yield writer
        writer.encode_frame(None)
