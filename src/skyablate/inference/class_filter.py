"""Restricting a backend's detections to some of the model's classes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from skyablate.errors import SkyablateError, format_suggestion, format_truncated_list
from skyablate.inference.backends.base import InferenceBackend
from skyablate.ops.nms import FloatArray
from skyablate.records import Detections, Pixels

ClassSelection = str | int | Iterable[str | int]


def resolve_class_indices(selection: ClassSelection, class_names: Sequence[str]) -> list[int]:
    """Return the sorted indices of `selection`: names or indices. A string of digits that is no name is an index."""
    selection = selection.tolist() if hasattr(selection, "tolist") else selection  # an array or a tensor
    items = list(selection) if isinstance(selection, Iterable) and not isinstance(selection, str) else [selection]
    indices = set()
    for item in items:
        if isinstance(item, str) and item in class_names:
            indices |= {index for index, name in enumerate(class_names) if name == item}
        elif str(item) in map(str, range(len(class_names))):
            indices.add(int(item))
        else:
            raise SkyablateError(
                f"The model has no class {item!r}.{format_suggestion(str(item), class_names)} Its classes, with "
                f"indices from 0 to {len(class_names) - 1}, are {format_truncated_list(class_names, 20)}."
            )
    if not indices:
        raise SkyablateError("`classes` is empty. Omit it to keep every class.")
    return sorted(indices)


class ClassFilterBackend(InferenceBackend):
    """Runs `backend`, and discards the candidates outside `class_indices` before NMS and its detection limit."""

    def __init__(self, backend: InferenceBackend, class_indices: Sequence[int]) -> None:
        super().__init__(backend.stride, backend.scoring)
        self.backend, self.class_indices = backend, class_indices
        self.runtime, self.precision = backend.runtime, backend.precision
        self.device_description = backend.device_description
        self.prefers_batches, self.num_streams = backend.prefers_batches, backend.num_streams

    def to_input(self, batch: Pixels) -> Any:
        return self.backend.to_input(batch)

    def forward(self, inputs: Any) -> tuple[FloatArray, FloatArray]:
        return self.backend.forward(inputs)

    def postprocess(
        self, boxes: FloatArray, scores: FloatArray, scaled_size: Sequence[int], original_size: tuple[int, int]
    ) -> Detections:
        # With one class per box, the filter applies to that class: removing `van` must not relabel a van as a car.
        labels = np.arange(scores.shape[1]) if self.scoring.several_classes else scores.argmax(axis=1, keepdims=True)
        return self.backend.postprocess(boxes, scores * np.isin(labels, self.class_indices), scaled_size, original_size)
