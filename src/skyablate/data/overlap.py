"""Find the images and sequences that train shares with a scored split, and leave those images out of train."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from skyablate.data.sequences import find_frames, get_source_name
from skyablate.errors import SkyablateError
from skyablate.records import Record, Split


@dataclass(frozen=True)
class Overlap:
    images: int = 0  # train images left out because they are also in the scored split
    sequences: int = 0  # videos or flights that have frames on both sides
    sequence_images: int = 0  # scored images in those sequences


def separate_splits(train: Split, scored: Split) -> tuple[Split, Overlap]:
    """Return `train` without the images of `scored`, and what the two shared. Raise if `scored` is mostly shared.

    Without shared images, `train` itself is returned. With `split=train`, the overlap is intended, and is kept.
    Both splits must have their original image paths, which `mask_crowds` replaces.
    """
    if scored.name == train.name:
        return train, Overlap()
    if _is_majority(duplicates := _find_duplicates(scored, train), scored):
        example = scored.records[min(duplicates)].image
        original = next(record.image for record in train.records if record.image.digest == example.digest)
        raise SkyablateError(
            f"{len(duplicates):,} of the {len(scored.records):,} {scored.name} images are also in train, such as "
            f"{example.path}{f', a copy of {original.path}' * (original.path != example.path)}. Scores on them would "
            f"measure memorization. Give {scored.name} images of its own. If a YOLO, COCO or VOC dataset has no val "
            "split, one is sampled from train. To score the training images on purpose, set split=train."
        )
    left_out, copies = _find_duplicates(train, scored), _find_copies(train, scored)
    # Where most source names recur, Roboflow has merged uploads with the same numbering, and these are no copies.
    if not _is_majority(copies, train) and not _is_majority(_find_copies(scored, train), scored):
        left_out |= copies
    if left_out:
        records = tuple(record for index, record in enumerate(train.records) if index not in left_out)
        train = replace(train, records=records)
        if not train.has_boxes:
            raise SkyablateError(f"Every train image with boxes is also in {scored.name}, so none is left to train on.")
    shared = find_shared_sequences(train, scored)
    return train, Overlap(len(left_out), len(shared), sum(shared.values()))


def remove_trained_images(train: Split, scored: Split) -> Split:
    """Return `scored` without the images of `train`, for a model that is already trained. Raise if most are."""
    separate_splits(train, scored)
    return remove_duplicates(scored, train)


def remove_duplicates(split: Split, other: Split) -> Split:
    """Return `split` without the records whose image bytes are also in `other`."""
    duplicates = _find_duplicates(split, other)
    return replace(
        split, records=tuple(record for index, record in enumerate(split.records) if index not in duplicates)
    )


def find_shared_sequences(train: Split, scored: Split) -> dict[str, int]:
    """Return the number of `scored` images in each sequence that also has frames in `train`.

    The Roboflow copies of an image that is not a frame count as a sequence.
    """
    records = (*train.records, *scored.records)
    sides: list[dict[str, list[int | None]]] = [defaultdict(list), defaultdict(list)]
    for index, (record, frame) in enumerate(zip(records, find_frames(records, train.classes), strict=True)):
        side, is_copy = sides[index >= len(train.records)], _is_roboflow_copy(record)
        if frame and frame.is_video:
            side[frame.sequence].append(None if is_copy else frame.number)
        elif is_copy:
            side[get_source_name(record)].append(None)
    train_numbers, scored_numbers = sides
    # If most frame numbers recur with other content, these are two videos of one name, like CVAT's `frame_000000`.
    return {
        sequence: len(numbers)
        for sequence, numbers in scored_numbers.items()
        if (others := train_numbers.get(sequence)) and not _is_renumbered(numbers, others)
    }


def _is_renumbered(numbers: Sequence[int | None], other_numbers: Sequence[int | None]) -> bool:
    return 2 * len(set(numbers) & set(other_numbers) - {None}) > min(len(numbers), len(other_numbers))


def _find_duplicates(split: Split, other: Split) -> set[int]:
    """Return the indices of the records of `split` whose image bytes are also in `other`."""
    digests = {record.image.digest for record in other.records}
    return {index for index, record in enumerate(split.records) if record.image.digest in digests}


def _find_copies(split: Split, other: Split) -> set[int]:
    """Return the indices of the records of `split` that are Roboflow's copies of a source image of `other`."""
    source_names = set(map(get_source_name, filter(_is_roboflow_copy, other.records)))
    return {index for index, record in enumerate(split.records) if get_source_name(record) in source_names}


def _is_roboflow_copy(record: Record) -> bool:
    return get_source_name(record) != record.name


def _is_majority(indices: set[int], split: Split) -> bool:
    return 2 * len(indices) > len(split.records)
