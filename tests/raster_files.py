"""Write the TIFF files that the raster tests read."""

import warnings
from contextlib import contextmanager

import numpy as np
import rasterio


@contextmanager
def create_tiff(path, width, height, count=3, dtype="uint8", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        warnings.catch_warnings(action="ignore"),
        rasterio.open(path, "w", "GTiff", width, height, count, dtype=dtype, **options) as dataset,
    ):
        yield dataset


def write_tiff(path, pixels, mask=None, descriptions=None, **options):
    """Write `pixels` (height, width) or (height, width, bands), with GDAL's creation `options`."""
    bands = np.atleast_3d(pixels).transpose(2, 0, 1)
    with create_tiff(path, *bands.shape[:0:-1], len(bands), bands.dtype, **options) as dataset:
        dataset.write(bands)
        if mask is not None:
            dataset.write_mask(mask)
        if descriptions:
            dataset.descriptions = descriptions
    return path
