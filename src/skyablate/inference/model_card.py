"""The metadata inside an exported file, which makes the file self-contained."""

import hashlib
import json
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Self

from defusedxml import ElementTree
from pydantic import Field

from skyablate.config.schema import PartConfig, Settings, StrictConfigModel
from skyablate.config.user_code import collect_user_modules, hash_modules, iterate_targets
from skyablate.errors import SkyablateError
from skyablate.utils.files import get_cache_directory, write_text

CARD_FORMAT = 1
EXPORT_SUFFIXES = {"onnx": ".onnx", "openvino": ".xml"}
RT_INFO_SECTION = "skyablate"  # in OpenVINO's runtime information


class ModelCard(StrictConfigModel):
    """Each field is stored as JSON text. A program without skyablate needs only those above `source`."""

    card_format: int
    classes: Annotated[list[str], Field(min_length=1)]
    longer_side: int | None  # None means no resizing
    stride: Annotated[int, Field(gt=0, le=1024)]
    padding_grey: int
    preprocess: PartConfig

    source: str  # the run id, or the checkpoint's file name
    int8: bool
    data_key: Annotated[str, Field(pattern=r"^[0-9a-f]*$")]  # see `cache_data_config`
    val_draw: dict[str, int | float | str]  # see `get_val_split`
    settings: dict[str, Any]
    preprocess_code: str | None = None  # see `hash_preprocess_code`

    def to_metadata(self) -> dict[str, str]:
        return {key: json.dumps(value) for key, value in self.model_dump().items()}

    @classmethod
    def from_file(cls, path: Path) -> Self:
        is_onnx = path.suffix.lower() == EXPORT_SUFFIXES["onnx"]
        metadata = _read_onnx_metadata(path) if is_onnx else _read_openvino_metadata(path)
        try:
            values = {key: json.loads(text) for key, text in metadata.items() if key in cls.model_fields}
            is_newer = values["card_format"] > CARD_FORMAT
        except (ValueError, KeyError, TypeError):
            raise SkyablateError(
                f"{path} was not written by `skyablate export`, so its classes and preprocessing are unknown."
            ) from None
        if is_newer:
            raise SkyablateError(f"{path} has card_format {values['card_format']}, which needs a newer skyablate.")
        return cls.from_dict(values, source=f"{path}: ")


def redact_settings(settings: Settings) -> dict[str, Any]:
    """Return `settings` as a dict without local paths and account names."""
    values = settings.model_dump()
    wandb: dict[str, Any] = {**values["wandb"], "project": "skyablate", "entity": None, "group": None, "tags": []}
    if isinstance(values["backbone"].get("pretrained"), str):
        values["backbone"]["pretrained"] = True
    # The arguments of loggers, callbacks and profilers can hold paths and credentials.
    values |= {"trainer": {}, "callbacks": {}, "logger": {}}
    return {**values, "data": {}, "weights": None, "store": "runs", "wandb": wandb}


def hash_preprocess_code(settings: Settings) -> str | None:
    """Hash the user's modules of the preprocessing, which runs outside the exported graph. None if there are none."""
    modules = collect_user_modules(iterate_targets(settings.preprocess))
    return hash_modules(modules) if modules else None


def get_val_split(data_config: PartConfig) -> dict[str, Any]:
    """Return the keys that select the held-out images of a dataset without a val split. Some formats have none."""
    values = {key: value for key, value in data_config.items() if key in ("val_share", "split_seed", "split_by")}
    return {"split_by": "image", **values} if values else {}  # a model without the key had its images sampled singly


def cache_data_config(data_config: PartConfig) -> str:
    """Write `data_config` to the local cache and return its key, so that no exported file contains a dataset path."""
    text = json.dumps(data_config)
    key = hashlib.sha256(text.encode()).hexdigest()[:16]
    with suppress(OSError):  # `eval` then asks for `data.root`
        write_text(_get_cache_path(key), text)
    return key


def load_cached_data_config(key: str) -> PartConfig:
    """Return the config that `cache_data_config` wrote, or an empty one on another machine."""
    return json.loads(path.read_bytes()) if (path := _get_cache_path(key)).is_file() else {}


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise SkyablateError(
            f"This needs {' and '.join(missing)}, from the optional extra '{extra}'. "
            f"In skyablate's source directory, run: pip install '.[{extra}]'"
        )


def _get_cache_path(key: str) -> Path:
    return get_cache_directory() / "data-of-exports" / f"{key}.json"


def _read_onnx_metadata(path: Path) -> dict[str, str]:
    require_extra("onnx", "onnx", "onnxruntime")
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

    try:
        return {item.key: item.value for item in onnx.load(path, "protobuf", load_external_data=False).metadata_props}
    except DecodeError:
        raise SkyablateError(f"{path} is truncated, corrupt or not an ONNX file.") from None


def _read_openvino_metadata(path: Path) -> dict[str, str]:
    require_extra("openvino", "openvino")
    try:
        entries = ElementTree.parse(path).findall(f"rt_info/{RT_INFO_SECTION}/*")
    except (ElementTree.ParseError, ValueError):
        raise SkyablateError(f"{path} is truncated, corrupt or not an OpenVINO model.") from None
    if entries and not path.with_suffix(".bin").is_file():
        raise SkyablateError(f"{path} needs its weights, {path.with_suffix('.bin').name}, in the same directory.")
    return {entry.tag: entry.get("value", "") for entry in entries}
