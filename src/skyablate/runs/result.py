"""The schema of `result.json`, which a run writes last."""

from typing import Any

from pydantic import BaseModel, ConfigDict

FORMAT_VERSION = 1


class StoredResult(BaseModel):
    """The keys of `result.json` in file order. A score is None if the split has no objects to compute it from.

    Only the writer validates. Readers use the dict of `RunDirectory.read_result`, as older releases stored fewer keys.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    id: str
    demo: bool
    split: str
    images: dict[str, int]  # image counts by split
    protocol: str = "coco"  # of the top-level scores
    classes: list[str]
    inputs: dict[str, str]  # digests of the data and the initial weights

    map50: float | None
    map50_95: float | None
    map75: float | None
    map_small: float | None
    map_medium: float | None
    map_large: float | None
    ap50_per_class: list[float | None]
    ap50_95_per_class: list[float | None]
    precision: float
    recall: float | None
    f1: float | None
    confidence: float | None
    false_detection_rate: float
    miss_rate: float | None
    miss_rate_at_common_false_rate: float | None
    common_false_rate: float
    max_detections: int
    visdrone: dict[str, Any] | None = None  # the official protocol's scores, for VisDrone data

    parameters: int
    gflops: float
    gflops_input: str
    scored_gflops: float
    scored_input: str
    size_mb: float
    parts: dict[str, dict[str, int | float]]
    fps: float
    latency: dict[str, Any]

    transfer: dict[str, dict[str, int]] | None = None  # parameter counts, for a run with `weights`
    loaded_fraction: float | None = None  # of the backbone's and neck's parameters, for a run with `weights`
    anchors: dict[str, str | bool] | None = None  # `policy`, `fitted` and, if true, `inherited`
    shared_with_train: dict[str, int] | None = None  # the fields of `data.overlap.Overlap`
    training_labels: dict[str, Any]
    provenance: list[dict[str, Any]]
    train_epochs: int
    train_samples: int
    train_images_per_s: float
    train_seconds: float
    data_wait_share: float
    train_step: dict[str, Any]
    peak_gpu_memory_mb: float | None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON document, without the optional sections that do not apply."""
        optional_keys = [name for name, field in type(self).model_fields.items() if field.default is None]
        return self.model_dump(exclude={name for name in optional_keys if getattr(self, name) is None})
