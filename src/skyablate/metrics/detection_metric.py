"""The scorer as a torchmetrics `Metric`, which gathers the detections of all ranks."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from skyablate.metrics.scoring import score
from skyablate.records import Detections, Split


class DetectionMetric(Metric):
    """Accumulate detections per image, in any order, then call `score` with `score_options`.

    A repeated image counts once, because `DistributedSampler` pads the ranks with repeats. `update` must be called
    for every image of `split`, unless `allow_partial` is set, in which case only the updated images are scored.
    Under DDP, `compute` and `gather_detections` are collective calls.
    """

    is_differentiable = False
    full_state_update = False

    headers: list[Tensor]  # per update: image index, detection count
    values: list[Tensor]  # per detection: x1, y1, x2, y2, score, label

    def __init__(self, split: Split, allow_partial: bool = False, **score_options: Any) -> None:
        super().__init__()
        self.split, self.allow_partial = split, allow_partial
        self.score_options = score_options
        self.add_state("headers", default=[], dist_reduce_fx="cat")
        self.add_state("values", default=[], dist_reduce_fx="cat")
        self.reset()

    def reset(self) -> None:
        super().reset()
        # Without a typed entry, a rank with no updates would contribute a float tensor to an int64 all_gather.
        for state in (self.headers, self.values):
            state.append(torch.empty(0, dtype=torch.int64, device=self.device))

    def update(self, index: int, detections: Detections) -> None:
        """Add the `detections` of the image `split.records[index]`."""
        if not 0 <= index < len(self.split.records):
            raise IndexError(f"Image index {index} is out of range for the split '{self.split.name}'.")
        rows = np.column_stack([detections.boxes, detections.scores, detections.labels]).astype(np.float64)
        self.headers.append(torch.tensor([int(index), len(rows)], device=self.device))
        # Store the float64 bits as int64: MPS has no float64, and casting the parent module would round floats.
        self.values.append(torch.from_numpy(rows.ravel().view(np.int64)).to(self.device))

    def gather_detections(self) -> list[Detections]:
        """Return the detections of every image from all ranks, in the order of `split.records`."""
        with self.sync_context():
            return list(self._unpack_state().values())

    def compute(self) -> dict[str, dict[str, Any]]:
        detections = self._unpack_state()
        split = replace(self.split, records=tuple(self.split.records[index] for index in detections))
        return score(split, list(detections.values()), **self.score_options)

    def _unpack_state(self) -> dict[int, Detections]:
        indices, counts = dim_zero_cat(self.headers).cpu().numpy().reshape(-1, 2).T
        rows = dim_zero_cat(self.values).cpu().numpy().view(np.float64).reshape(-1, 6)
        seen, first_updates = np.unique(indices, return_index=True)
        if len(seen) < len(self.split.records) and not self.allow_partial:
            # Counting the other images as false negatives would give a plausible but wrong result.
            raise RuntimeError(f"update() was called for only {len(seen)} of {len(self.split.records)} images.")
        updates = np.split(rows, np.cumsum(counts)[:-1])
        rows_by_image = {index: updates[update] for index, update in zip(seen.tolist(), first_updates, strict=True)}
        return {
            index: Detections(rows[:, :4].copy(), rows[:, 4].copy(), rows[:, 5].astype(np.int64))
            for index, rows in rows_by_image.items()
        }
