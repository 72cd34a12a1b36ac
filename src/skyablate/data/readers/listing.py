"""Convert parsed labels to the records of a split. The YOLO, COCO and VOC readers share this module."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from skyablate.data.images import describe_images
from skyablate.data.readers.geometry import order_corners
from skyablate.data.readers.paths import UNSPLIT, SplitNotFoundError
from skyablate.data.readers.val_split import sample_val_mask
from skyablate.data.sequences import Frame, find_frames
from skyablate.errors import SkyablateError, format_suggestion, format_truncated_list
from skyablate.records import EVERY_CLASS, Boxes, CocoId, ImageFile, Labels, Record, Split

DEFAULT_VAL_FRACTION = 0.2
# `conf/data` sets "sequence". A stored config without the key must keep the val split that its run was trained for.
DEFAULT_SPLIT_BY = "image"

_DONT_CARE = re.compile(r"don'?t[ _-]?care|ignored?([ _-]?regions?)?", re.IGNORECASE)
# The largest error of an edge whose center and size have six decimals, as a fraction of the image's side.
_ROUNDING_TOLERANCE = 1e-6
_MAX_LOCATIONS_SHOWN = 5


@dataclass(frozen=True)
class LabelEntry:
    """The labels of one image, before the image file is read."""

    image_path: Path
    label_path: Path
    boxes: Boxes  # (n, 4), xyxy of any two opposite corners
    labels: Labels  # (n,), indices into `DatasetListing.label_names`
    is_crowd: NDArray[np.bool_] | None = None  # (n,)
    is_normalized: bool = False  # whether `boxes` are fractions of the image's sides
    declared_size: tuple[int, int] | None = None
    areas: NDArray[np.float64] | None = None
    coco_id: CocoId | None = None


@dataclass(frozen=True)
class Subset:
    """The entries that the dataset's files group under one split name."""

    entries: list[LabelEntry]
    notes: Sequence[str] = ()
    coco_categories: Mapping[CocoId, str] | None = None


@dataclass(frozen=True)
class DatasetListing:
    """A dataset's class names and subsets. Each subset is read lazily."""

    root: Path
    label_names: Sequence[str]  # may contain duplicates and don't-care classes
    readers: Mapping[str, Callable[[], Subset]]  # by subset name: train, val, test, trainval or UNSPLIT
    notes: Sequence[str] = ()
    has_class_order: bool = True  # whether the files define the order of the classes
    read_images: bool = True  # if False, the declared image sizes are used, which is enough for scoring
    label_ids: Sequence[int] = ()  # the number of each of `label_names` in YOLO's label files

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(name for name in dict.fromkeys(self.label_names) if not is_dont_care(name))

    @property
    def training_subset(self) -> str:
        return next(name for name in ("train", "trainval", UNSPLIT, "val", "test") if name in self.readers)

    def is_val_sampled(self, val_fraction: float) -> bool:
        """Return whether val is sampled from the training subset."""
        return val_fraction > 0 and ("val" not in self.readers or self.training_subset == "val")

    def assign_subsets(self, val_fraction: float) -> dict[str, str]:
        """Map each available split to the subset that it is read from."""
        pool = self.training_subset
        explicit = {name: name for name in ("val", "test") if name in self.readers}
        if self.is_val_sampled(val_fraction):
            return {"train": pool, "val": pool, **({"test": "test"} if "test" in explicit and pool != "test" else {})}
        if pool in explicit:
            return {"val": pool, **explicit}
        # With nothing held out, a dataset with one subset is scored whole.
        return {"val": pool} if len(self.readers) == 1 else {"train": pool, **explicit}

    def build_split(
        self,
        name: str,
        val_fraction: float = DEFAULT_VAL_FRACTION,
        split_seed: int = 0,
        split_by: str = DEFAULT_SPLIT_BY,
    ) -> Split:
        """Read the split `name`. If there is no val subset, `val_fraction` of the training subset becomes val."""
        if isinstance(val_fraction, bool) or not isinstance(val_fraction, int | float) or not 0 <= val_fraction < 1:
            raise SkyablateError(f"data.val_share must be a fraction in [0, 1), not {val_fraction!r}.")
        if split_by not in ("sequence", "image"):
            raise SkyablateError(f"data.split_by must be sequence or image, not {split_by!r}.")
        if isinstance(split_seed, bool) or not isinstance(split_seed, int):
            raise SkyablateError(f"data.split_seed must be an integer, not {split_seed!r}.")
        subset_names = self.assign_subsets(val_fraction)
        if name not in subset_names:
            raise SplitNotFoundError(self._describe_missing_split(name, subset_names, val_fraction))
        subset = self.readers[subset_names[name]]()
        if not subset.entries:
            raise SplitNotFoundError(f"The {name} split of {self.root} has no images.")
        records, notes = self._build_records(subset.entries), [*self.notes, *subset.notes]
        if UNSPLIT in self.readers and UNSPLIT not in subset_names.values():
            notes += self._check_unused_labels(set(subset_names.values()))
        if self.is_val_sampled(val_fraction) and name != "test":
            frames = find_frames(records, self.class_names) if split_by == "sequence" else [None] * len(records)
            val_mask, pool = sample_val_mask(records, frames, val_fraction, split_seed, self.root), subset_names[name]
            notes.append(
                f"{self.root} has no {'train' if pool in ('val', 'test') else 'val'} split, so {sum(val_mask):,} of "
                f"its {len(records):,} {'' if pool == UNSPLIT else pool + ' '}images are sampled for val and the rest "
                f"are for training (data.val_share={val_fraction:g} data.split_seed={split_seed})."
                + _describe_sequences(frames, val_mask)
            )
            records = [record for record, is_val in zip(records, val_mask, strict=True) if is_val == (name == "val")]
        return Split(name, self.class_names, tuple(records), coco_categories=subset.coco_categories, notes=tuple(notes))

    def _check_unused_labels(self, used_subsets: set[str]) -> list[str]:
        """Return a note on labels outside every split. Raise if they are the majority, as next to `train_station/`."""
        try:
            unsplit_entries = self.readers[UNSPLIT]().entries
        except SkyablateError:  # an error in unused labels does not affect the splits
            return [f"{self.root} has labels that are in none of train, val and test. They are not used."]
        entries = (entry for name in sorted(used_subsets) for entry in self.readers[name]().entries)
        used = {entry.image_path: entry for entry in entries if len(entry.boxes)}
        if not (unused := [entry for entry in unsplit_entries if len(entry.boxes) and entry.image_path not in used]):
            return []
        message = (
            f"{len(unused):,} of the {len(unused) + len(used):,} labeled images of {self.root} are in none of train, "
            f"val and test: those of {_format_locations(unused)}."
        )
        if len(unused) <= len(used):
            return [f"{message} They are not used."]
        raise SkyablateError(
            f"{message} Only {_format_locations(used.values())} would be used, because its name contains a split name. "
            "If that is unintended, rename it, and val will be sampled from all images. Otherwise move the rest "
            "into a split or out of the dataset, or pass a data.yaml or COCO file that defines the splits."
        )

    def _describe_missing_split(self, name: str, splits: Mapping[str, str], val_fraction: float) -> str:
        if name in self.readers and self.is_val_sampled(val_fraction):
            return (
                f"{self.root} has only a {name} split, which is divided into train and val. To score it whole, "
                "with a model that was not trained on it, add data.val_share=0."
            )
        setting = " with data.val_share=0" if not val_fraction and name != "test" else ""
        return (
            f"{self.root} has no {name} split{setting}, only {' and '.join(splits)}.{format_suggestion(name, splits)}"
        )

    def _build_records(self, entries: list[LabelEntry]) -> list[Record]:
        # Sort by name, so that the same images give the same training run in every label format.
        entries = sorted(entries, key=lambda entry: (entry.image_path.name, str(entry.image_path)))
        class_indices = {name: index for index, name in enumerate(self.class_names)}
        label_map = np.array([class_indices.get(name, EVERY_CLASS) for name in self.label_names], np.int64)
        if self.read_images:
            images = describe_images([entry.image_path for entry in entries])
        else:
            images = [ImageFile(entry.image_path, *(entry.declared_size or (0, 0)), digest="") for entry in entries]
        records = [_build_record(entry, image, label_map) for entry, image in zip(entries, images, strict=True)]
        return _disambiguate_names(records)


def is_dont_care(class_name: str) -> bool:
    return bool(_DONT_CARE.fullmatch(class_name))


def parse_class_names(names: Sequence[str] | None) -> list[str]:
    if names is not None and not isinstance(names, list | tuple):
        raise SkyablateError(f"data.names must be a list, as in 'data.names=[{names}]'.")
    return [str(name) for name in names or ()]


def describe_unlabeled_images(images: Sequence[object], total_count: int, location: Path) -> list[str]:
    summary = f"{len(images):,} of {total_count:,} images in {location} have no label file"
    return [f"{summary}, and count as background: {images[0]}"] if images else []


def _describe_sequences(frames: Sequence[Frame | None], val_mask: Sequence[bool]) -> str:
    """Return a sentence, with a leading space, on how a sampled val split treats the sequences, if there are any."""
    sides = {(frame.sequence, is_val) for frame, is_val in zip(frames, val_mask, strict=True) if frame}
    if len(sides) > (sequence_count := len({sequence for sequence, _ in sides})):
        return " One video or flight has nearly all images, so val gets a consecutive block of them."
    return f" Each video or flight stays on one side ({sequence_count:,} found)." if sides else ""


def _format_locations(entries: Iterable[LabelEntry]) -> str:
    """List the first directories, or COCO files, that contain `entries`."""
    paths = dict.fromkeys(entry.image_path.parent if entry.coco_id is None else entry.label_path for entry in entries)
    return format_truncated_list([f"{path.parent.name}/{path.name}" for path in paths], _MAX_LOCATIONS_SHOWN)


def _build_record(entry: LabelEntry, image: ImageFile, label_map: Labels) -> Record:
    _validate_declared_size(entry, image)
    (boxes, flipped_count), labels = order_corners(entry.boxes), label_map[entry.labels]
    if entry.is_normalized:
        sides = np.array(image.size * 2)
        boxes = boxes * sides
        # Restore integer coordinates, or a 32x32 object would be small in one format and medium in another.
        rounded = boxes.round() + 0.0  # avoids -0.0, whose bytes would hash differently
        boxes = np.where(abs(boxes - rounded) <= _ROUNDING_TOLERANCE * sides, rounded, boxes)
    is_crowd = labels == EVERY_CLASS if entry.is_crowd is None else entry.is_crowd | (labels == EVERY_CLASS)
    if not is_crowd.any():
        return Record(
            image, boxes, labels, boxes[:0], areas=entry.areas, coco_id=entry.coco_id, flipped_count=flipped_count
        )
    areas = None if entry.areas is None else entry.areas[~is_crowd]
    objects, crowds = (boxes[~is_crowd], labels[~is_crowd]), (boxes[is_crowd], labels[is_crowd])
    return Record(image, *objects, *crowds, areas, entry.coco_id, flipped_count=flipped_count)


def _validate_declared_size(entry: LabelEntry, image: ImageFile) -> None:
    if entry.declared_size is None or entry.declared_size == image.size or not len(entry.boxes):
        return
    width, height = entry.declared_size
    hint = (
        "The labeling tool may have ignored its EXIF rotation: labels must be in pixels of the upright image."
        if (height, width) == image.size
        else "If the image was resized after labeling, use the original; otherwise correct the size."
    )
    raise SkyablateError(
        f"{entry.label_path} declares {image.path.name} as {width}x{height}, but {image.path} is "
        f"{image.width}x{image.height}. {hint}"
    )


def _disambiguate_names(records: list[Record]) -> list[Record]:
    """Set `long_name` where stems collide, as for frames of two videos, because detections are stored by name."""
    name_counts = Counter(record.name for record in records)
    if len(name_counts) == len(records):
        return records
    common_directory = os.path.commonpath([record.image.path.parent for record in records])
    return [
        replace(record, long_name=record.image.path.relative_to(common_directory).as_posix())
        if name_counts[record.name] > 1
        else record
        for record in records
    ]
