"""Recognize the frames of one video or flight by their file names and directories."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from skyablate.records import Record

# Names such as `harbor_0001` are frames if this many prefixes occur. With fewer, they are likely just numbered.
MIN_PREFIX_COUNT = 3

_VISDRONE = re.compile(r"(\d{7})_\d{5}_d_(\d{7})")
_HIT_UAV = re.compile(r"([01]_\d{2,3}_\d{2}_[01])_(\d{5})")  # night, altitude, camera angle and rain; serial number
_DRONE_PHOTO = re.compile(r"dji[_-](?:(\d{8})\d{6}[_-])?(\d{4})(?:[_-][a-z]{1,4})?")
# A prefix, a separator such as `_frame`, and a number.
_NUMBERED = re.compile(r"(.*?)([ _.#-]*(?:(?<![a-z])(?:frame|img|image)|(?<=[_-])f)?[ _.#-]*)(\d+)")
_VIDEO_NAME = re.compile(
    r"(?<![a-z])(video|vid|clip|seq|sequence|flight|mp4|mov|avi|mkv|uav\d{7}|dji[_-]\d{4,}|mot\d\d)(?![a-z])"
)
# Prefixes of numbered photos: none, a split's name, a camera's or generic word, or a date.
_ORDINARY_PREFIX = re.compile(
    r"(|.*(?<![a-z])(train|training|val|valid|validation|test|testing)\d*"
    r"|im|img|images?|pic|pictures?|photos?|dsc[a-z]?|dji|pxl|samples?|scenes?|tiles?|background|bg|pos|neg"
    r"|day|night|rgb|ir|thermal|aerial|drone|uav|real|synthetic)"
    r"|([a-z]+[ _-])?(19|20)\d\d(-?\d\d-?\d\d)?"
)
# Directories that name a file type or a split, and so no video.
_LAYOUT_DIRECTORY = re.compile(
    r"(jpeg)?images?|imgs?1?|data|frames|(.*[^a-z])?(train|training|trainval|val|valid|validation|test|testing)([^a-z].*)?"
)
_ROBOFLOW_SUFFIX = re.compile(r"_(jpe?g|png|bmp|tiff?|webp)$", re.IGNORECASE)


class Frame(NamedTuple):
    """The position of an image in a sequence."""

    sequence: str
    number: int
    is_video: bool = True  # False for a drone's numbered photos, which may or may not overlap


def get_source_name(record: Record) -> str:
    """Return the name of the original image. Roboflow names its augmented copies `NAME.rf.HASH`."""
    return record.name.partition(".rf.")[0]


def find_frames(records: Sequence[Record], class_names: Collection[str] = ()) -> list[Frame | None]:
    """Return the frame of each record, or None if its path names no sequence. A class name never names one."""
    root = os.path.commonpath({record.image.path.absolute().parent for record in records}) if records else ""
    classes = {name.lower() for name in class_names}

    @cache
    def get_directory_name(directory: Path) -> str:
        parts = (part.lower() for part in directory.absolute().relative_to(root).parts)
        return "/".join(part for part in parts if part not in classes and not _LAYOUT_DIRECTORY.fullmatch(part))

    frames: list[Frame | None] = []
    by_prefix: dict[str, dict[int, int]] = defaultdict(dict)  # the frame numbers by record index
    by_directory: dict[str, dict[int, int]] = defaultdict(dict)
    for index, record in enumerate(records):
        directory, stem = get_directory_name(record.image.path.parent), _get_original_stem(record)
        frames.append(_parse_frame(directory, stem))
        if not frames[index] and (match := _NUMBERED.fullmatch(stem)):
            prefix, _, digits = match.groups()
            if _ORDINARY_PREFIX.fullmatch(prefix):
                by_directory[directory][index] = int(digits)
            elif len(digits) >= 3 and match[2] and prefix not in classes:
                by_prefix[prefix][index] = int(digits)

    candidates = {prefix: numbers for prefix, numbers in by_prefix.items() if len(set(numbers.values())) > 1}
    if len(candidates) < MIN_PREFIX_COUNT:
        candidates = {}
    # A frame dump restarts its numbers in each directory. The parts of one collection of images do not.
    by_directory.pop("", None)
    number_sets = [set(numbers.values()) for numbers in by_directory.values()]
    if sum(map(len, number_sets)) > len(set().union(*number_sets)):
        candidates |= {f"{directory}/": numbers for directory, numbers in by_directory.items()}
    for sequence, numbers in candidates.items():
        for index, number in numbers.items():
            frames[index] = Frame(sequence, number)
    return frames


def _get_original_stem(record: Record) -> str:
    stem, is_roboflow, _ = record.image.path.stem.lower().partition(".rf.")
    return _ROBOFLOW_SUFFIX.sub("", stem) if is_roboflow else stem


def _parse_frame(directory: str, stem: str) -> Frame | None:
    """Return the frame if the path alone shows that the image is one."""
    if match := _VISDRONE.fullmatch(stem) or _HIT_UAV.fullmatch(stem):
        return Frame(match[1], int(match[2]))
    if match := _DRONE_PHOTO.fullmatch(stem):
        return Frame(f"{directory}/dji{match[1] or ''}", int(match[2]), is_video=False)
    if not (match := _NUMBERED.fullmatch(stem)):
        return None
    prefix, separator, digits = match.groups()
    if _VIDEO_NAME.search(prefix) or (prefix and "frame" in separator):
        return Frame(prefix, int(digits))
    if "frame" in separator or _VIDEO_NAME.search(directory):
        return Frame(f"{directory}/{prefix}", int(digits))
    return None
