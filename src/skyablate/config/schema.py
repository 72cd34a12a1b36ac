"""The schema of one run's settings. `conf/config.yaml` documents the keys and has their defaults."""

import math
from typing import Annotated, Any, Literal, Self, get_args

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic.types import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from skyablate.config.trainer_arguments import REPLACEMENT_KEYS, SUPPORTED_ARGUMENTS, is_debugging
from skyablate.errors import SkyablateError, format_suggestion

MIN_INPUT_SIZE, MAX_INPUT_SIZE = 64, 8192
TYPICAL_IMAGE_SIZE = (1360, 765)  # VisDrone's most common size, assumed for `resolution=native` without images
MAX_MINUTES = 1_000_000

Fraction = Annotated[float, Field(ge=0, le=1)]
CodeSource = Literal["checked", "stored", "current"]
PartConfig = dict[str, Any]  # a `_target_` and its arguments; empty for an option named `none`

LINEAR_SCHEDULER = {"_target_": "skyablate.training.lr_scheduler.compute_linear_factor", "_partial_": True}
NEAREST_UPSAMPLE = {"_target_": "skyablate.nn.upsampling.Nearest", "_partial_": True}
STRIDED_DOWNSAMPLE = {"_target_": "skyablate.nn.downsampling.StridedConv", "_partial_": True}
WANDB_LOGGER = {"wandb": {"_target_": "pytorch_lightning.loggers.WandbLogger"}}


class StrictConfigModel(BaseModel):
    """An immutable model that rejects unknown keys, which Hydra accepts with a `+` prefix."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def from_dict(cls, values: object, source: str = "") -> Self:
        """Validate `values`. The first error is raised as a `SkyablateError` whose message starts with `source`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            # A misspelled key also causes a missing key, and is the more useful error to report.
            details = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        path = [str(name) for name in details["loc"] if "[" not in str(name) and name != "constrained-int"]
        key, value, reason = ".".join(path), details["input"], details["msg"].removeprefix("Value error, ")
        if details["type"] == "extra_forbidden":
            message = f"there is no key '{key}'.{format_suggestion(path[-1], cls._collect_field_names())}"
        elif details["type"] == "missing":
            message = f"the key '{key}' is missing."
        else:
            message = f"{key}: {reason}." if isinstance(value, dict) else f"{key}={value}: {reason}."
        raise SkyablateError(source + message.removeprefix(": "))

    @classmethod
    def _collect_field_names(cls) -> set[str]:
        names = set(cls.model_fields)
        for field in cls.model_fields.values():
            for annotation in (field.annotation, *get_args(field.annotation)):
                if isinstance(annotation, type) and issubclass(annotation, StrictConfigModel):
                    names |= annotation._collect_field_names()
        return names


class ScaleSettings(StrictConfigModel):
    width: Annotated[float, Field(gt=0, le=4)]
    depth: Annotated[float, Field(gt=0, le=8)]
    neck_depth: Annotated[float, Field(gt=0, le=8)] | None = None  # replaces `depth` in the neck
    max_channels: PositiveInt | None = None  # caps channel counts before `width` applies
    large: bool = False  # whether every C3k2 is nested, as in YOLO11 from scale m on


class LateralSettings(StrictConfigModel):
    node_widths: dict[str, PositiveInt] | None = None


class LevelSettings(StrictConfigModel):
    backbone: list[str]  # the levels that the backbone passes to the neck
    heads: list[str]

    @model_validator(mode="after")
    def _check_pyramid(self) -> Self:
        if len(self.heads) < 2 or self.heads != self.backbone[: len(self.heads)]:
            raise ValueError("heads must be the first two or more of the backbone's levels")
        levels = ["p2", "p3", "p4", "p5", "p6"]
        if self.backbone not in (levels[start:stop] for start in range(3) for stop in (3, 4, 5)):
            raise ValueError("backbone must list consecutive levels from p2 to p6, finest first, and include p4")
        return self


class ClassSettings(StrictConfigModel):
    merge: dict[str, list[str]]


class PlacementSettings(StrictConfigModel):
    sites: list[str]


class BudgetSettings(StrictConfigModel):
    narrow: Annotated[float, Field(gt=0, le=1)]
    max_depth: PositiveFloat | None
    shrink: Annotated[float, Field(gt=0, le=1)]
    seeds: PositiveInt


class ScheduleSettings(StrictConfigModel):
    final_lr_factor: Fraction
    warmup_epochs: NonNegativeFloat
    warmup_min_steps: NonNegativeInt
    warmup_bias_lr: NonNegativeFloat
    warmup_momentum: Annotated[float, Field(gt=0, lt=1)]
    images_per_update: PositiveInt
    clip_norm: PositiveFloat
    ema_decay: Annotated[float, Field(ge=0, lt=1)]
    ema_ramp_updates: PositiveFloat
    hold: Annotated[float, Field(ge=0, lt=1)] = 0
    smooth: bool = False


class CropSettings(StrictConfigModel):
    side: Annotated[int, Field(ge=MIN_INPUT_SIZE, le=MAX_INPUT_SIZE)]
    patch: Annotated[int, Field(ge=32)]
    undivided: Fraction
    on_objects: Fraction
    rarity: Fraction
    frozen_norms: Annotated[float, Field(ge=0, lt=1)] = 0


class RasterSettings(StrictConfigModel):
    bands: list[PositiveInt] | None = None
    scaling: Literal["robust", "legacy"] | list[float] = "robust"

    @field_validator("bands", mode="before")
    @classmethod
    def _check_band_count(cls, bands: object) -> object:
        bands = [bands] if isinstance(bands, int) else bands
        if bands is not None and not (isinstance(bands, list) and len(bands) in (1, 3)):
            raise ValueError("it must list one band or three, numbered from 1, as in [3,2,1]")
        return bands

    @field_validator("scaling", mode="before")
    @classmethod
    def _check_scaling(cls, scaling: object) -> object:
        match scaling:
            case "robust" | "legacy":
                return scaling
            case [int() | float() as low, int() | float() as high] if -1e30 < low < high < 1e30:
                return scaling
        raise ValueError("it must be robust, legacy, or the values that become black and white, as in [15,45]")


class AugmentSettings(StrictConfigModel):
    mosaic: Fraction
    final_epochs_without_mosaic: NonNegativeInt
    scale: Annotated[float, Field(ge=0, lt=1)]
    translate: Annotated[float, Field(ge=0, le=0.5)]
    transforms: dict[str, PartConfig]


class ScoringSettings(StrictConfigModel):
    min_confidence: Fraction
    nms_iou: Fraction
    several_classes: bool
    max_detections: Annotated[int, Field(gt=0, le=10_000)]
    confidence: Fraction | None
    common_false_rate: Fraction
    voting_iou: Annotated[float, Field(gt=0, le=1)] | None = None
    nms: bool = True


class WandbSettings(StrictConfigModel):
    mode: Literal["auto", "online", "offline", "disabled"]
    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")]
    entity: str | None
    group: str | None
    tags: list[Annotated[str, Field(min_length=1, max_length=64)]] = []
    log_model: bool = False
    images: NonNegativeInt


class Settings(StrictConfigModel):
    options: dict[str, str]  # the option selected in each group; informational only

    backbone: PartConfig
    scale: ScaleSettings
    levels: LevelSettings
    stem: PartConfig
    body: PartConfig
    pool: PartConfig
    activation: PartConfig
    block: PartConfig
    attention: PartConfig
    placement: PlacementSettings
    fusion: PartConfig
    refine: PartConfig
    laterals: LateralSettings = LateralSettings()
    upsample: PartConfig = NEAREST_UPSAMPLE
    downsample: PartConfig = STRIDED_DOWNSAMPLE
    neck: PartConfig
    head: PartConfig
    assigner: PartConfig
    loss: PartConfig
    criterion: PartConfig
    optimizer: PartConfig
    scheduler: PartConfig = LINEAR_SCHEDULER
    data: PartConfig
    classes: ClassSettings
    preprocess: PartConfig
    crops: CropSettings | None = None  # keys that the first stored format lacks have defaults
    raster: RasterSettings = RasterSettings(scaling="legacy")

    revision: int
    resolution: PositiveInt | Literal["native"]
    minutes: Annotated[float, Field(gt=0, le=MAX_MINUTES)] | None = None  # precedes `epochs`, for `_limit_epochs`
    epochs: PositiveInt
    steps_per_epoch: PositiveInt | None = None
    batch_size: PositiveInt
    devices: Annotated[int, Field(ge=1, le=64)]
    seed: NonNegativeInt
    weights: str | None
    split: Literal["train", "val", "test", "challenge"]
    precision: Literal["auto", "bf16", "fp16", "float32"]
    anchors: Literal["auto", "fit", "keep", "coverage"] = "coverage"
    budget: BudgetSettings
    schedule: ScheduleSettings
    augment: AugmentSettings
    scoring: ScoringSettings
    trainer: dict[str, Any] = {}
    callbacks: dict[str, PartConfig] = {}

    store: str
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
    code: CodeSource = "checked"
    workers: Literal["auto"] | NonNegativeInt
    compile: Literal["auto"] | bool = "auto"
    validations: PositiveInt
    logger: dict[str, PartConfig] = WANDB_LOGGER
    wandb: WandbSettings

    @classmethod
    def from_stored_dict(cls, values: Any, source: str) -> Self:
        """Validate the settings that any release stored in a run or an export."""
        match values:
            case {"assigner": {"_target_": "skyablate.detection.NearestCells"} as assigner}:
                # Release 0.2.0 stored `soft`, which affected only training.
                values = {**values, "assigner": {key: value for key, value in assigner.items() if key != "soft"}}
        return cls.from_dict(values, source)

    @property
    def input_size(self) -> int | Literal["native"]:
        """The longer side of the network's input before padding. `budget.shrink` does not apply to `native`."""
        # `budget.shrink` assumes a head at stride 8. Heads from stride 16 need twice the size to separate objects.
        factor = min(self.budget.shrink * (2 if self.levels.heads[0] == "p4" else 1), 1)
        return "native" if self.resolution == "native" else round(self.resolution * factor)

    @property
    def input_size_label(self) -> str:
        return "native size" if self.input_size == "native" else f"{self.input_size} px"

    @property
    def duration_label(self) -> str:
        if self.minutes:
            return f"minutes {self.minutes:g}"
        return f"steps {self.epochs * self.steps_per_epoch:,}" if self.steps_per_epoch else f"epochs {self.epochs}"

    @property
    def sample_side(self) -> int:
        """The side length of a training sample in pixels, before padding."""
        if self.crops:
            return self.crops.side
        return max(TYPICAL_IMAGE_SIZE) if self.input_size == "native" else self.input_size

    @property
    def is_demo(self) -> bool:
        """Whether the data or the budget makes the scores a demonstration only."""
        return "demo" in (self.options.get("data"), self.options.get("budget"))

    @property
    def is_debugging(self) -> bool:
        """Whether a `trainer` argument shortens the run, so that it must not be stored as finished."""
        return is_debugging(self.trainer)

    @property
    def data_reader(self) -> PartConfig:
        """The `data` config without `fraction`, which applies to the reader's output."""
        return {key: value for key, value in self.data.items() if key != "fraction"}

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(), sort_keys=False, allow_unicode=True)

    @field_validator("crops", mode="before")
    @classmethod
    def _convert_empty_to_none(cls, crops: object) -> object:
        return crops or None

    @field_validator("epochs")
    @classmethod
    def _limit_epochs(cls, epochs: int, info: ValidationInfo) -> int:
        """Divide `minutes`, if set, into one epoch per minute: at least 10, and at most `epochs`."""
        minutes = info.data.get("minutes")
        return min(epochs, max(10, math.ceil(minutes))) if minutes else epochs

    @model_validator(mode="after")
    def _check_data_fraction(self) -> Self:
        fraction = self.data.get("fraction", 1)
        if type(fraction) not in (int, float) or not 0 < fraction <= 1:
            raise ValueError(f"data.fraction={fraction} must be a number above 0 and at most 1")
        return self

    @model_validator(mode="after")
    def _check_trainer_arguments(self) -> Self:
        for name in self.trainer:
            if name in REPLACEMENT_KEYS:
                raise ValueError(f"trainer.{name} is derived from the key '{REPLACEMENT_KEYS[name]}'. Set that key")
            if name not in SUPPORTED_ARGUMENTS:
                raise ValueError(
                    f"there is no key 'trainer.{name}'.{format_suggestion(name, SUPPORTED_ARGUMENTS)} "
                    f"The supported Trainer arguments are {', '.join(SUPPORTED_ARGUMENTS)}"
                )
        return self

    @model_validator(mode="after")
    def _check_batch_and_input_size(self) -> Self:
        if self.batch_size % self.devices:
            raise ValueError(f"batch_size={self.batch_size} is not divisible by devices={self.devices}")
        # Batch norm cannot train on one image whose deepest feature map is 1x1.
        min_size = max(MIN_INPUT_SIZE, 65 * ("p6" in self.levels.backbone))
        if self.crops and self.crops.side < min_size:
            raise ValueError(f"crops.side={self.crops.side} must be at least {min_size}")
        if self.input_size != "native" and not min_size <= self.input_size <= MAX_INPUT_SIZE:
            shrink_note = f" (budget.shrink is {self.budget.shrink})" if self.budget.shrink != 1 else ""
            raise ValueError(
                f"resolution={self.resolution} gives an input of {self.input_size} px{shrink_note}; "
                f"it must be from {min_size} to {MAX_INPUT_SIZE}"
            )
        return self
