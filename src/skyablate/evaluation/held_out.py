"""Keeps the images that a model was trained on out of the split on which it is evaluated."""

from contextlib import suppress

from skyablate.config.schema import Settings
from skyablate.data.overlap import remove_duplicates, remove_trained_images
from skyablate.errors import SkyablateError
from skyablate.inference.loading import ModelSource
from skyablate.inference.model_card import load_cached_data_config
from skyablate.records import Split
from skyablate.runs.job import read_split
from skyablate.runs.run_directory import RunDirectory


def select_held_out_images(source: ModelSource, split: Split) -> Split:
    """Return `split` without the training images of `source`. Raises if those are most of it.

    `split` is unchanged if the training data are unknown, or if `split=train` or `data.val_share=0` requests them.
    """
    if not split.has_boxes or split.name == "train" or not (stored := _read_training_settings(source)):
        return split
    settings = source.settings
    if stored.data.get("val_share") and settings.data.get("val_share") == 0:
        return split
    if (settings.data, split.name) == (stored.data, stored.split):
        return split
    candidates = [stored] if stored.data else []
    # If the stored dataset is gone, one of the same format is taken for its moved copy.
    candidates += [settings] if settings.options["data"] == stored.options["data"] else []
    for candidate in candidates:
        if train := _read_trained_split(candidate, split.name if split.name == stored.split else None):
            return remove_trained_images(train, split)
    return split


def _read_training_settings(source: ModelSource) -> Settings | None:
    """Return settings with the `data` and the `split` of the training of `source`, or None for a `.pt` checkpoint."""
    if source.format == "run":
        return RunDirectory(source.path).read_settings()
    if source.card is None or source.card.source.lower().endswith(".pt"):
        return None
    stored = Settings.from_stored_dict(source.card.settings, source=f"{source.path}: ")
    return stored.model_copy(update={"data": load_cached_data_config(source.card.data_key), "split": "val"})


def _read_trained_split(settings: Settings, left_out_split: str | None) -> Split | None:
    """Return the train split without the images of `left_out_split`, or None if it is unreadable."""
    with suppress(SkyablateError, OSError):
        train = read_split(settings, "train")
        return remove_duplicates(train, read_split(settings, left_out_split)) if left_out_split else train
    return None
