"""Scale values of more than 8 bits to uint8. A thermal camera uses so narrow a range that the high byte is flat."""

from collections.abc import Iterable

import cv2
import numpy as np
from numpy.typing import NDArray

from skyablate.config.schema import RasterSettings
from skyablate.records import Pixels

ValueRange = tuple[float, float]  # the values that become 0 and 255

# Programs fill margins with these values, or with the limits of a float type, often without declaring them as nodata.
_FILL_VALUES, _MIN_FILL_MAGNITUDE = (0, -9999, -10000, -32767, -32768, 32767, 65535), 1e30
# A value is an outlier if it lies outside the median-filtered range by more than this fraction of that range.
OUTLIER_DISTANCE = 0.5


def to_float32(values: np.ndarray) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):  # the limits of float64 become infinite
        return values.astype(np.float32, order="C")


def compute_value_range(chunks: Iterable[NDArray[np.float32]], dtype: np.dtype, settings: RasterSettings) -> ValueRange:
    """Return one range for an image that consists of `chunks` (bands, height, width), in which NaN marks nodata.

    `dtype` is the stored type. `robust` is the minimum and maximum without outliers. Unlike a percentile, it keeps
    the values of a warm object that covers a tiny fraction of the image.
    """
    if not isinstance(settings.scaling, str):
        return settings.scaling[0], settings.scaling[1]
    # An 8-bit image that is stored in 16 bits has only multiples of 257 or of 256.
    multipliers = [257, 256] if dtype == np.uint16 else []
    filtered_low, filtered_high, extremes = np.inf, -np.inf, [np.empty(0, np.float32)]
    for band in (band for chunk in chunks for band in chunk):
        values = band[np.isfinite(band)]
        if not values.size:
            continue
        multipliers = [multiplier for multiplier in multipliers if not (values.astype(np.uint16) % multiplier).any()]
        low, high = _compute_filtered_range(band) if settings.scaling == "robust" else (values.min(), values.max())
        filtered_low, filtered_high = min(filtered_low, low), max(filtered_high, high)
        extremes.append(np.unique(values[(values <= low) | (values >= high)]))
    if multipliers:
        return 0, 255 * multipliers[0]
    values = np.concatenate(extremes)
    if filtered_high > filtered_low:
        margin = OUTLIER_DISTANCE * (float(filtered_high) - float(filtered_low))
        values = values.astype(float)
        values = values[(values >= float(filtered_low) - margin) & (values <= float(filtered_high) + margin)]
    return (float(values.min()), float(values.max())) if values.size else (0, 0)


def scale_to_uint8(values: NDArray[np.float32], value_range: ValueRange) -> Pixels:
    """Map `value_range` linearly to [0, 255] and clip. NaN becomes 0."""
    low, high = np.float32(value_range[0]), np.float32(value_range[1])
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = (values - low) * (255 / (high - low or 1))
    return np.fmin(np.fmax(scaled.round(), 0), 255).astype(np.uint8)


def _compute_filtered_range(band: NDArray[np.float32]) -> ValueRange:
    """Return the range of the 3x3 medians, which no dead pixel or line affects, away from nodata and fill values."""
    is_measurement = (np.abs(band) < _MIN_FILL_MAGNITUDE) & ~np.isin(band, _FILL_VALUES)
    is_interior = cv2.erode(is_measurement.view(np.uint8), np.ones((3, 3), np.uint8), borderValue=(0,))
    medians = cv2.medianBlur(band, 3)[is_interior.view(bool)]
    return medians.min(initial=np.inf), medians.max(initial=-np.inf)
