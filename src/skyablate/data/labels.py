"""Edit a split's labels: merge or reorder its classes, and repair invalid boxes for training."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from skyablate.errors import SkyablateError, format_suggestion
from skyablate.records import EVERY_CLASS, Boxes, Labels, Record, Split

DROPPED_LABEL = -1


def merge_classes(split: Split, members_by_class: Mapping[str, Sequence[str]]) -> Split:
    """Relabel `split` with the keys of `members_by_class`. Drop the boxes of classes that no key lists."""
    label_map = np.full(len(split.classes), DROPPED_LABEL)
    for label, (class_name, members) in enumerate(members_by_class.items()):
        for member in members:
            if member not in split.classes:
                raise SkyablateError(
                    f"classes.merge.{class_name}: the dataset has no class '{member}'."
                    f"{format_suggestion(member, split.classes)} Its classes are {', '.join(split.classes)}."
                )
            if label_map[split.classes.index(member)] not in (DROPPED_LABEL, label):
                raise SkyablateError(f"classes.merge: '{member}' is in two of the merged classes.")
            label_map[split.classes.index(member)] = label
    # The official protocol is defined for VisDrone's ten classes only.
    records = _remap_labels(split, label_map)
    return Split(split.name, tuple(members_by_class), records, is_visdrone=False, notes=split.notes)


def align_classes(split: Split, class_names: Sequence[str], source_name: str) -> Split:
    """Return `split` with labels that index `class_names`, those of the model or detections file `source_name`.

    Classes are matched by name. `class_names` may have extra classes, and may lack those without a box in `split`.
    """
    if tuple(class_names) == split.classes:
        return split
    label_map = np.array([class_names.index(name) if name in class_names else DROPPED_LABEL for name in split.classes])
    if any((label_map[record.labels] == DROPPED_LABEL).any() for record in split.records):
        raise SkyablateError(
            f"{source_name} was made for the classes {', '.join(class_names)}, "
            f"but the dataset has {', '.join(split.classes)}."
        )
    return replace(split, classes=tuple(class_names), records=_remap_labels(split, label_map), is_visdrone=False)


def _remap_labels(split: Split, label_map: Labels) -> tuple[Record, ...]:
    records = []
    for record in split.records:
        keep = label_map[record.labels] != DROPPED_LABEL
        areas = None if record.areas is None else record.areas[keep]
        record = replace(record, boxes=record.boxes[keep], labels=label_map[record.labels[keep]], areas=areas)
        if record.crowd_labels is not None:
            is_class_agnostic = record.crowd_labels == EVERY_CLASS
            crowd_labels = np.where(is_class_agnostic, EVERY_CLASS, label_map[record.crowd_labels])
            keep = is_class_agnostic | (crowd_labels != DROPPED_LABEL)
            record = replace(record, ignored_regions=record.ignored_regions[keep], crowd_labels=crowd_labels[keep])
        records.append(record)
    return tuple(records)


def repair_boxes(record: Record) -> tuple[Boxes, Labels, Counter[str]]:
    """Clip boxes to the image, and drop empty and duplicate ones. Return the boxes, labels and counts of each repair.

    Only training uses the repaired boxes. Scoring uses the original ones.
    """
    boxes = record.boxes.clip(0, record.image.size * 2)
    has_area = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) > 0
    rows = np.ascontiguousarray(np.column_stack([boxes + 0.0, record.labels]))  # -0.0 would differ from 0.0 as bytes
    unique_indices = np.fromiter(dict(zip(rows.view("V40").ravel().tolist(), count())).values(), np.int64)
    keep = unique_indices[has_area[unique_indices]]
    repair_counts = {
        "drawn from another corner": record.flipped_count,
        "clipped to the image": int(((boxes != record.boxes).any(axis=1) & has_area).sum()),
        "dropped for having no area": int((~has_area).sum()),
        "dropped as repeats": int(has_area.sum()) - len(keep),
    }
    return boxes[keep], record.labels[keep], Counter(repair_counts)


def count_repairs(split: Split) -> dict[str, int]:
    """Return the nonzero counts of `repair_boxes`, summed over `split`."""
    return dict(sum((repair_counts for *_, repair_counts in map(repair_boxes, split.records)), Counter()))
