import pytest

from skyablate.config.composer import initialize_hydra
from skyablate.errors import SkyablateError
from skyablate.inference.loading import EVALUATION_KEYS
from skyablate.inference.overrides import InferenceOverrides
from support import compose_settings


def apply_overrides(*overrides, scoring=None):
    return InferenceOverrides(overrides, EVALUATION_KEYS).apply_to(compose_settings().model_dump(), {}, scoring or {})


def test_inference_overrides_take_precedence_over_scoring_defaults():
    scoring = apply_overrides("scoring.nms_iou=0.3", scoring={"nms_iou": 0.45, "min_confidence": 0.25}).scoring
    assert (scoring.nms_iou, scoring.min_confidence) == (0.3, 0.25)


@pytest.mark.parametrize("overrides", [("resolution=512", "+classes.merge.car=[car,van]"), ("classes=vehicles",)])
def test_inference_overrides_give_the_settings_of_the_composer(overrides):
    assert apply_overrides(*overrides) == compose_settings(*overrides)


def test_inference_overrides_work_inside_a_hydra_application():
    compose_settings()  # fills the cache, since composing needs an uninitialized Hydra
    with initialize_hydra():
        assert apply_overrides("resolution=512").resolution == 512


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("neck=aff", "'neck' cannot be set"),
        ("scoring.nms_iuo=0.5", "Did you mean 'scoring.nms_iou'"),
        ("+scoring.nms_iuo=0.5", "Did you mean 'nms_iou'"),
        ("+scoring.nms_iou=0.5", "An item is already at 'scoring.nms_iou'"),
    ],
)
def test_inference_overrides_reject_invalid_keys(override, message):
    with pytest.raises(SkyablateError, match=message):
        apply_overrides(override)
