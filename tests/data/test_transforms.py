import colorsys

import numpy as np
import pytest

from skyablate.data.colour import HsvGain
from skyablate.data.transforms import Sample, build_mosaic
from skyablate.records import PADDING_GRAY


def make_tile(channel, rng):
    """Return a black tile with a 30 px square in `channel`, which is also its label. Channel 3 is invisible."""
    height, width = rng.integers(60, 100, 2)
    (x, y), image = rng.integers(2, 25, 2), np.zeros((height, width, 4), np.uint8)
    image[y : y + 30, x : x + 30, channel] = 250
    return Sample(image[..., :3].copy(), np.array([[x, y, x + 30, y + 30, channel]], np.float32))


def test_build_mosaic_boxes_match_the_area_and_centroid_of_their_pixels():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        image, boxes = build_mosaic([make_tile(channel, rng) for channel in range(4)], 96, 0.5, 0.1, rng)
        masks = image / 250 * ~(image == PADDING_GRAY).all(axis=2, keepdims=True)
        for channel in range(3):
            mask, channel_boxes = masks[..., channel], boxes[boxes[:, 4] == channel]
            if not len(channel_boxes):
                assert mask.sum() < 0.11 * 45**2, seed
                continue
            ((x1, y1, x2, y2, _),) = channel_boxes
            centroid = [np.average(np.arange(96) + 0.5, weights=mask.sum(axis=axis)) for axis in (0, 1)]
            assert centroid == pytest.approx([(x1 + x2) / 2, (y1 + y2) / 2], abs=0.25), seed
            assert mask.sum() == pytest.approx((x2 - x1) * (y2 - y1), abs=20), seed


@pytest.mark.parametrize("gains", [(1, 1, 1), (1.015, 1.7, 0.6), (0.985, 0.3, 1.4), (2, 2, 2), (0, 1, 1), (1, 0, 0.5)])
def test_hsv_gain_matches_colorsys(gains):
    image = np.random.default_rng(0).integers(256, size=(20, 31, 3), dtype=np.uint8)
    image[0, :4] = [(0, 0, 0), (255, 255, 255), (9, 9, 0), (0, 200, 200)]
    hues, saturations, values = (np.array([colorsys.rgb_to_hsv(*rgb) for rgb in image.reshape(-1, 3) / 255]) * gains).T
    expected = 255 * np.array(list(map(colorsys.hsv_to_rgb, hues % 1, saturations.clip(0, 1), values.clip(0, 1))))
    actual = HsvGain(0, 0, 0).apply(image, gains=np.array(gains))
    assert np.abs(actual.reshape(-1, 3) - expected).max() < 0.501
