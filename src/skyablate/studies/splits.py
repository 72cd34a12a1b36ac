"""Reads the splits on which trained runs are scored, timed and diagnosed."""

import json
from dataclasses import dataclass

from skyablate.config.schema import Settings
from skyablate.data.overlap import Overlap, find_shared_sequences, remove_trained_images
from skyablate.errors import SkyablateError
from skyablate.records import Split
from skyablate.runs.job import read_split
from skyablate.runs.run_id import hash_crowd_annotations, hash_split


@dataclass(frozen=True)
class ScoredSplit:
    split: Split
    digests: dict[str, str]  # under the names that they have in the `inputs` of `result.json`
    overlap: Overlap
    excluded_count: int  # images of the dataset's split that `split` omits because they are also in train


class SplitReader:
    """Reads each split once, however many runs use it."""

    def __init__(self) -> None:
        self._splits: dict[str, Split] = {}
        self._scored_splits: dict[str, ScoredSplit] = {}

    def read_split(self, settings: Settings, name: str) -> Split:
        if (key := _get_key(settings, name)) not in self._splits:
            self._splits[key] = read_split(settings, name)
        return self._splits[key]

    def read_scored_split(self, settings: Settings, name: str) -> ScoredSplit:
        """Return the split `name` for scoring a trained run. Raises if it has no labels or is mostly in train.

        Training has ended, so the images that the split shares with train are omitted from the split instead.
        """
        if (key := _get_key(settings, name)) not in self._scored_splits:
            split = self.read_split(settings, name)
            if not split.has_boxes:
                raise SkyablateError(
                    f"the {name} split of {settings.data.get('root', 'the data')} has no labels, so it has no scores. "
                    f"To save a run's detections on it: skyablate eval RUN split={name} --coco-json DIRECTORY"
                )
            image_count, overlap = len(split.records), Overlap()
            if name != "train":
                train = self.read_split(settings, "train")
                split = remove_trained_images(train, split)
                sequences = find_shared_sequences(train, split)
                overlap = Overlap(0, len(sequences), sum(sequences.values()))
            self._scored_splits[key] = ScoredSplit(
                split, _hash_scored(split), overlap, image_count - len(split.records)
            )
        return self._scored_splits[key]

    def read_whole_split(self, settings: Settings, name: str) -> ScoredSplit:
        """Return the split `name` as training scores it: with all its images, and without a comparison with train."""
        split = self.read_split(settings, name)
        if not split.has_boxes:
            raise SkyablateError(f"the {name} split of {settings.data.get('root', 'the data')} has no boxes.")
        return ScoredSplit(split, _hash_scored(split), Overlap(), 0)


def _hash_scored(split: Split) -> dict[str, str]:
    crowd_digest = hash_crowd_annotations(split)
    return {"scored": hash_split(split)} | ({"scored_marks": crowd_digest} if crowd_digest else {})


def _get_key(settings: Settings, name: str) -> str:
    return json.dumps([settings.data_reader, settings.classes.merge, name])
