"""Sample a val split from a dataset that has none."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from skyablate.data.sequences import Frame, get_source_name
from skyablate.errors import SkyablateError
from skyablate.records import Record

# A sequence is cut only if whole sequences give val less than this part of its requested size.
_MIN_RELATIVE_VAL_SIZE = 0.25


def sample_val_mask(
    records: Sequence[Record], frames: Sequence[Frame | None], fraction: float, seed: int, root: Path
) -> list[bool]:
    """Return whether each record is in val. `frames` has each record's position in a sequence, if it is in one.

    Copies of an image share a split, as do the frames of a sequence, and both splits get objects. Images and
    sequences are ranked by a hash of their names, so that adding images reassigns few of the existing ones.
    """
    source_by_digest: dict[str, str] = {}
    sources = [source_by_digest.setdefault(record.image.digest, get_source_name(record)) for record in records]
    with_objects = {source for source, record in zip(sources, records, strict=True) if len(record.boxes)}
    if len(with_objects) < 2:
        raise SkyablateError(f"{root} has no val split, and sampling one needs 2 or more distinct images with objects.")
    sequences = {frame.sequence for frame in frames if frame}
    if len({frame for frame in frames if frame}) > len(sequences):
        mask = _sample_sequences(records, frames, fraction, seed)
        if any(mask):  # or else copies have merged everything into one group
            return mask
    val_sources: set[str] = set()
    for group, min_count in ((with_objects, 1), (set(sources) - with_objects, 0)):
        ranked = _rank_by_hash(group, seed)
        val_sources.update(ranked[: min(max(round(fraction * len(ranked)), min_count), len(ranked) - min_count)])
    return [source in val_sources for source in sources]


def _rank_by_hash(names: Iterable[str], seed: int) -> list[str]:
    return sorted(names, key=lambda name: hashlib.sha256(os.fsencode(f"{seed} {name}")).digest())


def _sample_sequences(
    records: Sequence[Record], frames: Sequence[Frame | None], fraction: float, seed: int
) -> list[bool]:
    groups = _group_records(records, frames)
    sizes = Counter(group for group, record in zip(groups, records, strict=True) if len(record.boxes))
    background_sizes = Counter(group for group in groups if group not in sizes)
    val_groups = _select_groups(sizes, fraction, seed)
    target, val_size = fraction * sizes.total(), sum(sizes[group] for group in val_groups)
    largest = max(sorted(sizes), key=sizes.__getitem__)
    if len(val_groups) == len(sizes):
        val_groups.remove(largest)
        val_size -= sizes[largest]
    elif val_size < target / 2:
        smallest = min(
            (group for group in _rank_by_hash(sizes, seed) if group not in val_groups), key=sizes.__getitem__
        )
        if 2 * (val_size + sizes[smallest]) <= sizes.total():
            val_groups.add(smallest)
            val_size += sizes[smallest]
    block: set[int] = set()
    if val_size < _MIN_RELATIVE_VAL_SIZE * target:
        members = {index: frame for index, frame in enumerate(frames) if frame and groups[index] == largest}
        block = _select_block(records, members, (target - val_size) / sizes[largest], seed)
    val_groups |= _select_groups(background_sizes, fraction, seed)
    return [group in val_groups or index in block for index, group in enumerate(groups)]


def _group_records(records: Sequence[Record], frames: Sequence[Frame | None]) -> list[str]:
    """Name each record's sequence or source image. Groups that share an image with objects are merged."""
    names = [
        f"{frame.sequence}/" if frame else get_source_name(record)
        for record, frame in zip(records, frames, strict=True)
    ]
    parents: dict[str, str] = {}

    def find_root(name: str) -> str:
        while name in parents:
            name = parents[name]
        return name

    name_by_digest: dict[str, str] = {}
    for record, frame, name in zip(records, frames, names, strict=True):
        if len(record.boxes) or not frame:  # unrelated videos can have the same black frame
            first, second = sorted(map(find_root, (name, name_by_digest.setdefault(record.image.digest, name))))
            if first != second:
                parents[second] = first
    return list(map(find_root, names))


def _select_groups(sizes: Counter[str], fraction: float, seed: int) -> set[str]:
    """Take each group, in the order of their hashes, that brings the total size closer to `fraction` of all."""
    selected, remainder = set(), fraction * sizes.total()
    for group in _rank_by_hash(sizes, seed):
        if sizes[group] < 2 * remainder:
            selected.add(group)
            remainder -= sizes[group]
    return selected


def _select_block(records: Sequence[Record], members: dict[int, Frame], fraction: float, seed: int) -> set[int]:
    """Return the indices of consecutive frames of `members` that have `fraction` of its frames with objects.

    Seed 0 selects the end of the sequence, and each further seed the block before that.
    """
    digests: dict[str, int] = {}
    numbers = {index: digests.setdefault(records[index].image.digest, frame.number) for index, frame in members.items()}
    labeled = sorted({number for index, number in numbers.items() if len(records[index].boxes)})
    size = min(max(round(fraction * len(labeled)), 1), len(labeled) - 1)
    if size < 1:
        return set()
    end = len(labeled) - seed % (len(labeled) // size) * size
    first, stop = labeled[end - size], labeled[end] if end < len(labeled) else float("inf")
    return {index for index, number in numbers.items() if first <= number < stop}
