"""The interface of a backend, with the padding and post-processing that all backends have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from skyablate.config.schema import ScoringSettings
from skyablate.data.preprocessing import compute_margins, pad_images
from skyablate.ops.nms import FloatArray, non_max_suppression
from skyablate.records import Detections, Pixels

INPUT_NAME, OUTPUT_NAMES = "images", ("boxes", "scores")  # of an exported graph
_NMS_KEYS = {"min_confidence", "nms_iou", "max_detections", "several_classes", "voting_iou", "nms"}


class InferenceBackend(ABC):
    """Pads images, runs the network and applies NMS. A subclass implements `to_input` and a thread-safe `forward`."""

    runtime: str  # the library that runs the network
    device_description: str
    precision: str
    prefers_batches: bool = False  # whether a batch is faster than its images one by one
    num_streams: int = 1  # the number of threads that should call the backend concurrently

    def __init__(self, stride: int, scoring: ScoringSettings) -> None:
        self.stride, self.scoring = stride, scoring
        # For a dataset with other classes than the model's: the model's class indices for each dataset class.
        self.class_mapping: Sequence[Sequence[int]] | None = None

    @abstractmethod
    def to_input(self, batch: Pixels) -> Any:
        """Convert the padded uint8 RGB images `batch` (batch, height, width, 3) to the argument of `forward`."""

    @abstractmethod
    def forward(self, inputs: Any) -> tuple[FloatArray, FloatArray]:
        """Return xyxy boxes (batch, priors, 4) in input pixels, and scores (batch, priors, classes) from 0 to 1."""

    def __call__(self, images: Sequence[Pixels], original_sizes: Sequence[tuple[int, int]]) -> list[Detections]:
        """Detect objects in resized `images` of one padded shape. `original_sizes` are (width, height)."""
        boxes, scores = self.forward(self.prepare_input(images))
        scaled_sizes = [image.shape[1::-1] for image in images]
        return list(map(self.postprocess, boxes, scores, scaled_sizes, original_sizes))

    def prepare_input(self, images: Sequence[Pixels]) -> Any:
        return self.to_input(pad_images(images, self.stride))

    def postprocess(
        self, boxes: FloatArray, scores: FloatArray, scaled_size: Sequence[int], original_size: tuple[int, int]
    ) -> Detections:
        """Apply NMS to one image's output of `forward`, and map the boxes to pixels of the original image."""
        if self.class_mapping is not None:
            scores = np.column_stack([scores[:, indices].max(axis=1, initial=0) for indices in self.class_mapping])
        detections = non_max_suppression(boxes, scores, **self.scoring.model_dump(include=_NMS_KEYS))
        corners = detections.boxes.reshape(-1, 2, 2) - compute_margins(scaled_size, self.stride)
        corners = (corners * original_size / scaled_size).clip(0, original_size)
        return Detections(corners.reshape(-1, 4), detections.scores, detections.labels)
