"""Mapping a model's classes to a dataset's."""

import re
from collections.abc import Sequence

from skyablate.errors import SkyablateError, format_suggestion, format_truncated_list

MAX_LISTED_NAMES = 20


def match_classes(model_names: Sequence[str], data_names: Sequence[str], match: str | None) -> list[list[int]]:
    """Return, for each of `data_names`, the indices of the `model_names` that map to it.

    Equal names match, regardless of order, case and separators. Without `match`, every dataset class needs a match.
    `match` is `order`, `names`, or additional pairs as in `person=pedestrian,motorcycle=motor`.
    """
    if match == "order" or (match is None and list(model_names) == list(data_names)):
        if len(model_names) != len(data_names):
            counts = f"the model has {len(model_names)} classes, and the dataset has {len(data_names)}"
            raise SkyablateError(f"--match order: {counts}.")
        return [[index] for index in range(len(data_names))]
    pairs = _parse_pairs(match, model_names, data_names) if match not in (None, "names") else {}
    targets = [pairs.get(name, name) for name in map(_normalize_name, model_names)]
    mapping = [[i for i, target in enumerate(targets) if target == name] for name in map(_normalize_name, data_names)]
    missing = [name for name, indices in zip(data_names, mapping, strict=True) if not indices]
    if missing and (match is None or len(missing) == len(data_names)):
        raise SkyablateError(
            f"The model has no class for the dataset's {format_truncated_list(missing, MAX_LISTED_NAMES)}. "
            f"It detects {format_truncated_list(model_names, MAX_LISTED_NAMES)}. "
            "Use --match MODEL_CLASS=DATASET_CLASS,... or, "
            "if only the names differ, --match order. With --match names, the unmatched classes count as missed."
        )
    return mapping


def _parse_pairs(match: str, model_names: Sequence[str], data_names: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for pair in match.split(","):
        model_name, separator, data_name = pair.partition("=")
        if not separator:
            raise SkyablateError(f"--match takes order, names or pairs such as person=pedestrian, not '{pair}'.")
        for name, known_names, owner in ((model_name, model_names, "model"), (data_name, data_names, "dataset")):
            if _normalize_name(name) not in map(_normalize_name, known_names):
                raise SkyablateError(
                    f"--match: the {owner} has no class '{name}'.{format_suggestion(name, known_names)}"
                )
        if pairs.setdefault(_normalize_name(model_name), _normalize_name(data_name)) != _normalize_name(data_name):
            raise SkyablateError(f"--match: the model's '{model_name}' can map to one class only.")
    return pairs


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()
