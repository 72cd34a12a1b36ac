"""Convert a georeferenced raster's pixel coordinates to WGS 84."""

from pathlib import Path

import numpy as np
import rasterio.transform
import rasterio.warp
from rasterio._err import CPLE_BaseError  # rasterio exports the errors of GDAL and PROJ nowhere else

from skyablate.data.images import is_tiff, read_format
from skyablate.data.tiff import TiffFile, open_dataset, use_gdal
from skyablate.errors import SkyablateError


class Georeferencing:
    """The geotransform or ground control points of a TIFF, JPEG or PNG, from its tags, world file or .aux.xml."""

    def __init__(self, path: Path) -> None:
        self.path = path
        driver, is_rotated = ("GTiff", False) if is_tiff(path) else read_format(path)
        self.has_transform = self.has_crs = False
        # A photograph with an EXIF rotation is no map, and programs disagree on the pixels that its world file means.
        if is_rotated or driver not in ("GTiff", "JPEG", "PNG"):
            return
        with use_gdal(path, read_sidecars=True), open_dataset(path, driver) as dataset:
            self._transform, self._crs = (
                dataset.gcps if dataset.transform.is_identity else (dataset.transform, dataset.crs)
            )
            self.has_transform = not dataset.transform.is_identity or bool(self._transform)
            # A survey without GPS has a local coordinate system, which has no position on the Earth.
            self.has_crs = bool(
                self.has_transform and self._crs and not self._crs.wkt.startswith(("LOCAL_CS", "ENGCRS"))
            )

    def to_wgs84(self, points: np.ndarray) -> np.ndarray:
        """Convert xy `points` (n, 2) to longitude and latitude. (0, 0) is the top left corner of the upright image."""
        if is_tiff(self.path):
            with TiffFile(self.path) as file:
                points = file.to_stored_points(points)
        columns, rows = points.T
        try:
            with use_gdal(self.path):
                xs, ys = rasterio.transform.xy(self._transform, rows, columns, offset="ul")
                positions = np.column_stack(rasterio.warp.transform(self._crs, "EPSG:4326", xs, ys))
        except CPLE_BaseError as error:
            raise SkyablateError(f"The coordinates of {self.path} cannot be converted to WGS 84: {error}") from None
        if not (np.isfinite(positions).all() and (np.abs(positions[:, 1]) <= 90).all()):
            raise SkyablateError(f"The coordinates of {self.path} lie outside its coordinate reference system.")
        return positions
