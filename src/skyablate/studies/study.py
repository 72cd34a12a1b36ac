"""A study: the rows of one table, each a list of overrides. A sweep is a study that has no file."""

import os
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from skyablate.config.groups import EXPERIMENTS_DIRECTORY
from skyablate.config.overrides import is_hydra_override
from skyablate.config.schema import Fraction, StrictConfigModel
from skyablate.errors import SkyablateError, collapse_whitespace, format_suggestion

Measure = Literal[
    "map50",
    "map50_95",
    "false_detection_rate",
    "miss_rate",
    "precision",
    "recall",
    "f1",
    "parameters",
    "gflops",
    "size_mb",
    "fps",
]
"""The keys of `result.json` that a paper can state or make a claim about."""

TableColumn = Literal[
    "map50",
    "difference",
    "interval",
    "map50_95",
    "map75",
    "map_small",
    "map_medium",
    "map_large",
    "ap50_per_class",
    "official_map50",
    "official_map50_95",
    "precision",
    "recall",
    "f1",
    "false_detection_rate",
    "miss_rate",
    "parameters",
    "gflops",
    "size_mb",
    "fps",
    "latency_ms",
]
EXTERNAL_SUFFIX = " (external)"
DETECTION_SPLITS = ("val", "test", "challenge", "train")
EXTERNAL_KEYS = ("classes", "first_class", "parameters", "gflops", "size_mb")
MAX_IMAGE_COUNT = 32


class StudyRow(StrictConfigModel):
    name: str = Field(min_length=1)
    overrides: list[str] = Field(default_factory=list)
    stated: dict[Measure, float] = Field(default_factory=dict)  # the paper's figures, in the units of a result
    stated_ap50: dict[str, Fraction] = Field(default_factory=dict)  # the same, by class name
    derived: list[Measure] = Field(default_factory=list)  # keys of `stated` computed from other figures
    note: str | None = None

    detections: dict[str, list[str]] | None = None  # another tool's results: by split, one path per seed
    classes: list[str] = Field(default_factory=list)  # that tool's class names, in its order
    first_class: Literal[0, 1] | None = None
    parameters: PositiveInt | None = None  # its cost, as given by the study's author
    gflops: PositiveFloat | None = None
    size_mb: PositiveFloat | None = None

    @property
    def is_external(self) -> bool:
        return self.detections is not None

    @property
    def paths_by_split(self) -> dict[str, list[str]]:
        return self.detections or {}

    @property
    def label(self) -> str:
        """The name that tables and plots show."""
        return self.name.removesuffix(EXTERNAL_SUFFIX) + EXTERNAL_SUFFIX if self.is_external else self.name

    @field_validator("detections", mode="before")
    @classmethod
    def _normalize_detections(cls, value: object) -> object:
        """Accept a path or a list of paths, which are for val, or a mapping from a split to either."""
        if value is None:
            return None
        paths_by_split = {
            split: [os.fspath(path) if isinstance(path, os.PathLike) else path for path in _to_list(paths)]
            for split, paths in (value if isinstance(value, dict) else {"val": value}).items()
        }
        if unknown := [split for split in paths_by_split if split not in DETECTION_SPLITS]:
            raise ValueError(f"'{unknown[0]}' is not one of the splits {', '.join(DETECTION_SPLITS)}")
        if "val" not in paths_by_split:
            raise ValueError("the key 'val' is missing; the confidence threshold of every split is chosen on val")
        if not all(paths and all(paths) for paths in paths_by_split.values()):
            raise ValueError("a path is empty")
        if len(set(map(len, paths_by_split.values()))) > 1:
            raise ValueError("each split needs the same number of paths, one per seed")
        return {"val": paths_by_split["val"]} | paths_by_split

    @model_validator(mode="after")
    def _check_external_keys(self) -> Self:
        if self.is_external and self.overrides:
            raise ValueError(f"the row '{self.name}' has `detections`, so it is not trained and takes no `overrides`")
        if not self.is_external and (keys := [key for key in EXTERNAL_KEYS if getattr(self, key) not in (None, [])]):
            raise ValueError(f"`{keys[0]}` applies only to a row with `detections`, which '{self.name}' lacks")
        return self

    @model_validator(mode="after")
    def _check_stated_scores(self) -> Self:
        for measure, value in self.stated.items():
            if measure not in ("parameters", "gflops", "size_mb", "fps") and not 0 <= value <= 1:
                raise ValueError(f"stated.{measure} must be a fraction from 0 to 1, not {value:g}")
        return self


class Claim(StrictConfigModel):
    """A paper's statement that `row` is above `against` in the measures `up`, and below it in `down`."""

    text: str
    row: str
    against: str
    up: list[Measure] = Field(default_factory=list)
    down: list[Measure] = Field(default_factory=list)


class Paper(StrictConfigModel):
    name: str
    note: str | None = None  # a caveat for comparing the paper's figures with measured ones
    protocol: list[str]  # the overrides under which a run follows the paper
    images: dict[str, PositiveInt] | None = None  # by split; None if the paper's data are not public
    defined_otherwise: list[Measure] = Field(default_factory=list)  # its figures for these are never comparable


class Study(StrictConfigModel):
    name: str
    title: str | None = None
    baseline: str | None = None  # a row's name; by default the first row
    seeds: PositiveInt | None = None  # by default the budget's
    overrides: list[str] = Field(default_factory=list)  # for every row
    rows: list[StudyRow] = Field(min_length=1)
    paper: Paper | None = None
    claims: list[Claim] = Field(default_factory=list)
    per_class: bool = False  # whether the table's columns are the classes' AP50
    columns: Annotated[list[TableColumn], Field(min_length=1)] | None = None  # of the main table, after the ticks
    components: dict[str, list[str]] | None = None  # the overrides of each tick column, by its heading
    images: list[str] = Field(default_factory=list, max_length=MAX_IMAGE_COUNT)  # to draw every row's detections on
    directory: str | None = None  # where the relative paths of `detections` start; set when the study is loaded

    @field_validator("components", mode="before")
    @classmethod
    def _normalize_components(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        for name, overrides in value.items():
            if not overrides or not all("=" in str(override) for override in _to_list(overrides)):
                raise ValueError(f"'{name}' needs one or more overrides of the form key=value")
        return {name: _to_list(overrides) for name, overrides in value.items()}

    def resolve_paths(self, directory: Path) -> Self:
        """Return the study with `directory` as the start of the relative paths of its external rows."""
        if not any(row.is_external for row in self.rows):
            return self
        return self.model_copy(update={"directory": str(directory.absolute() / (self.directory or ""))})

    @field_validator("images", mode="before")
    @classmethod
    def _reject_numeric_names(cls, names: object) -> object:
        if isinstance(names, list) and any(isinstance(name, int | float) for name in names):
            raise ValueError("YAML reads a name such as 000010 or 1_60_30 as a number. Put each name in quotes")
        return names

    @property
    def baseline_name(self) -> str:
        return self.baseline or self.rows[0].name

    def rename_rows(self, new_names: dict[str, str]) -> Self:
        """Return a copy in which the rows, the baseline and the claims use `new_names`, keyed by the old names."""

        def rename(item: Any, *keys: str) -> Any:
            return item.model_copy(update={key: new_names.get(getattr(item, key), getattr(item, key)) for key in keys})

        rows = [rename(row, "name") for row in self.rows]
        claims = [rename(claim, "row", "against") for claim in self.claims]
        return rename(self, "baseline").model_copy(update={"rows": rows, "claims": claims})

    @model_validator(mode="after")
    def _check_rows_and_claims(self) -> Self:
        names = [row.name for row in self.rows]
        labels = [*names, *(row.label for row in self.rows if row.label != row.name)]
        if duplicates := [name for name in labels if labels.count(name) > 1]:
            raise ValueError(f"two rows are named '{duplicates[0]}'")
        if self.baseline is not None and self.baseline not in names:
            raise ValueError(f"the baseline '{self.baseline}' is not the name of a row")
        for override in (*self.overrides, *(text for row in self.rows for text in row.overrides)):
            if is_hydra_override(override):
                raise ValueError(f"'{override}' belongs on the command line: a study cannot configure Hydra")
        for claim in self.claims:
            if unknown := [name for name in (claim.row, claim.against) if name not in names]:
                raise ValueError(f"a claim names '{unknown[0]}', which is not a row")
            if not claim.up and not claim.down:
                raise ValueError(f"the claim '{claim.text}' has neither 'up' nor 'down'")
        return self


def _to_list(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def list_builtin_studies() -> list[str]:
    return sorted(path.stem for path in EXPERIMENTS_DIRECTORY.glob("*.yaml"))


def load_studies(names: Sequence[str]) -> list[Study]:
    """Load `names`, each a built-in study, the path of a study file, or `all` for the studies of every paper."""
    paper_names = [name for name in list_builtin_studies() if _load_study(name).paper] if "all" in names else []
    expanded_names = chain.from_iterable(paper_names if name == "all" else [name] for name in names)
    return [_load_study(name) for name in dict.fromkeys(expanded_names)]


def _load_study(name: str) -> Study:
    builtin_names = list_builtin_studies()
    path = EXPERIMENTS_DIRECTORY / f"{name}.yaml" if name in builtin_names else Path(name)
    if not path.is_file():
        suggestion = format_suggestion(name, builtin_names)
        raise SkyablateError(f"'{name}' is not a file or a built-in study ({', '.join(builtin_names)}).{suggestion}")
    try:
        # Unlike PyYAML's loader, OmegaConf's rejects a duplicate key.
        with path.open("rb") as file:
            values = OmegaConf.to_container(OmegaConf.load(file))
    except yaml.reader.ReaderError as error:
        raise SkyablateError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise SkyablateError(f"{path} is not valid YAML: {collapse_whitespace(error)}") from None
    if not isinstance(values, dict) or not values:
        raise SkyablateError(f"{path} must contain a mapping with the key 'rows'.")
    return Study.from_dict({"name": path.stem, **values}, source=f"{path}: ").resolve_paths(path.parent)
