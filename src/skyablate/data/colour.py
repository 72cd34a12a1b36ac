"""YOLOv5's HSV jitter, which multiplies each channel. albumentations' `HueSaturationValue` adds offsets instead."""

from typing import Any

import numpy as np
from albumentations import ImageOnlyTransform
from numpy import float32, int32, uint8

from skyablate.nn.kernels.jit import compile_inline, compile_kernel
from skyablate.records import Pixels

ZERO, HALF, ONE, TWO, THREE, FOUR, SIX, MAX_VALUE = map(float32, (0, 0.5, 1, 2, 3, 4, 6, 255))


class HsvGain(ImageOnlyTransform):
    """Multiplies hue, saturation and value by gains from [1 - limit, 1 + limit]. The arguments are the limits."""

    def __init__(self, hue: float, saturation: float, value: float, p: float = 1.0) -> None:
        super().__init__(p=p)
        if not all(0 <= limit <= 1 for limit in (hue, saturation, value)):
            raise ValueError(f"{hue=}, {saturation=} and {value=} must each be from 0 to 1")
        self.hue, self.saturation, self.value = hue, saturation, value

    def get_params(self) -> dict[str, Any]:
        return {"gains": 1 + self.random_generator.uniform(-1, 1, 3) * (self.hue, self.saturation, self.value)}

    def apply(self, image: Pixels, gains: np.ndarray, **_: Any) -> np.ndarray:
        output = np.empty(image.shape, uint8)
        _apply_hsv_gains(image.ravel(), output.ravel(), *gains.astype(float32))
        return output


@compile_kernel
def _apply_hsv_gains(rgb: Any, output: Any, hue_gain: Any, saturation_gain: Any, value_gain: Any) -> None:
    """Convert flat `rgb` to HSV, scale it and convert it back, in one pass to OpenCV's three. Hue is in [0, 6)."""
    for index in range(len(rgb) // 3):
        red, green, blue = float32(rgb[3 * index]), float32(rgb[3 * index + 1]), float32(rgb[3 * index + 2])
        value = max(red, green, blue)
        chroma = value - min(red, green, blue)
        difference = green - blue if value == red else blue - red if value == green else red - green
        primary_hue = (SIX if green < blue else ZERO) if value == red else TWO if value == green else FOUR
        hue = (primary_hue + difference / max(chroma, ONE)) * hue_gain
        hue = hue - SIX if hue >= SIX else hue
        saturation = min(chroma / max(value, ONE) * saturation_gain, ONE)
        value = min(value * value_gain, MAX_VALUE)
        output[3 * index] = _compute_channel(THREE - abs(hue - THREE), value, value * saturation)
        output[3 * index + 1] = _compute_channel(abs(hue - TWO), value, value * saturation)
        output[3 * index + 2] = _compute_channel(abs(hue - FOUR), value, value * saturation)


@compile_inline
def _compute_channel(hue_distance: Any, value: Any, chroma: Any) -> Any:
    """Interpolate from `value` at a `hue_distance` of 1 from the channel's primary hue to `value - chroma` at 2."""
    return uint8(int32(value + HALF - chroma * max(min(hue_distance - ONE, ONE), ZERO)))
