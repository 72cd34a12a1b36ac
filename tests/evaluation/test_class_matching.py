import pytest

from skyablate.errors import SkyablateError
from skyablate.evaluation.class_matching import match_classes

DATA_NAMES = ("pedestrian", "car", "awning-tricycle")


@pytest.mark.parametrize(
    ("model_names", "match", "expected"),
    [
        (("Awning Tricycle", "boat", "Car", "pedestrian"), None, [[3], [2], [0]]),
        (("行人", "汽车", "三轮车"), "order", [[0], [1], [2]]),
        (("person", "car", "van"), "names", [[], [1], []]),
        (("person", "car", "van"), "person=pedestrian,van=car", [[0], [1, 2], []]),
    ],
)
def test_match_classes_uses_names_unless_match_is_given(model_names, match, expected):
    assert match_classes(model_names, DATA_NAMES, match) == expected


@pytest.mark.parametrize(
    ("match", "message"),
    [
        (None, "no class for the dataset's pedestrian, awning-tricycle"),
        ("order", "the model has 2 classes"),
        ("persn=pedestrian", "Did you mean 'person'"),
        ("person=car,person=pedestrian", "one class only"),
        ("person", "pairs such as"),
    ],
)
def test_match_classes_rejects_an_incomplete_or_invalid_mapping(match, message):
    with pytest.raises(SkyablateError, match=message):
        match_classes(("person", "car"), DATA_NAMES, match)
