"""A run's id: a hash of exactly the settings and inputs that affect its result."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

from skyablate.config.schema import LINEAR_SCHEDULER, Settings
from skyablate.config.trainer_arguments import is_observer, select_hashed_arguments
from skyablate.records import Split
from skyablate.utils.files import find_pretrained_file, hash_file

# Keys that affect only execution or logging. The second line's are hashed by content instead.
UNHASHED_KEYS: dict[str, Any] = {
    **dict.fromkeys(["options", "store", "device", "workers", "compile", "validations", "logger", "wandb"], True),
    **dict.fromkeys(["data", "classes", "weights", "code"], True),
    "budget": {"seeds"},
}
# The (section, key) pairs that older releases lack. They are hashed only if they differ from the schema's default.
LATER_KEYS = (
    *(("", group) for group in ("laterals", "upsample", "downsample")),
    *(("scale", key) for key in ("neck_depth", "max_channels", "large")),
    ("scoring", "nms"),
)


def hash_split(split: Split) -> str:
    """Hash the classes, image contents and annotations of `split`."""
    digest = hashlib.sha256(json.dumps([split.classes, split.is_visdrone]).encode())
    for record in split.records:
        digest.update(json.dumps([record.name, record.image.digest, len(record.boxes)]).encode())
        for array in (record.boxes, record.labels, record.ignored_regions):
            digest.update(array.tobytes())
    return digest.hexdigest()


def hash_crowd_annotations(split: Split) -> str | None:
    """Hash the crowd labels and areas of `split`, if any. `hash_split` omits them, so other formats keep their ids."""
    annotations = {
        record.name: [None if array is None else array.tolist() for array in (record.crowd_labels, record.areas)]
        for record in split.records
        if record.crowd_labels is not None or record.areas is not None
    }
    return hashlib.sha256(json.dumps(annotations).encode()).hexdigest() if annotations else None


@cache
def _hash_file_cached(path: Path, mtime_ns: int) -> str:
    return hash_file(path)


def get_hashed_settings(settings: Settings) -> dict[str, Any]:
    """Return the values of `settings` that affect the result."""
    values = settings.model_dump(exclude=UNHASHED_KEYS)
    if not settings.attention:
        del values["placement"]
    # Stored runs without the key followed the `coverage` rule, and keep their ids.
    if settings.anchors == "coverage" or not settings.assigner.get("refit"):
        del values["anchors"]
    if settings.minutes:
        del values["steps_per_epoch"]
    # Transforms run in the order of their keys, which the hash's sorting would lose.
    values["augment"]["transforms"] = list(values["augment"]["transforms"].values())
    values["trainer"] = select_hashed_arguments(settings.trainer)
    values["callbacks"] = [callback for callback in settings.callbacks.values() if not is_observer(callback)]
    if values["callbacks"]:
        # A callback can act on the validation scores, as early stopping does.
        values["validations"] = settings.validations
    return values


def compute_run_id(settings: Settings, inputs: dict[str, str]) -> str:
    """Hash `settings` and `inputs`, the digests of the data, initial weights and user code, to 12 hex digits."""
    values = get_hashed_settings(settings)
    del values["raster"]  # `inputs` has those of its values that affect the images
    # These groups are hashed only if they differ from the default, so that stored runs without them keep their ids.
    for group, default in {"scheduler": LINEAR_SCHEDULER, "trainer": {}, "callbacks": []}.items():
        if values[group] == default:
            del values[group]
    for section, key in LATER_KEYS:
        model, section_values = (getattr(settings, section), values[section]) if section else (settings, values)
        if getattr(model, key) == type(model).model_fields[key].default:
            del section_values[key]
    if isinstance(pretrained := settings.backbone.get("pretrained"), str):
        path = find_pretrained_file(Path(pretrained))
        values["backbone"]["pretrained"] = _hash_file_cached(path, path.stat().st_mtime_ns)
    # Parsing every number as a float gives `lr=1` and `lr=1.0` the same id.
    normalized = json.loads(json.dumps([values, inputs]), parse_int=float)
    return hashlib.sha256(json.dumps([settings.seed, normalized], sort_keys=True).encode()).hexdigest()[:12]
