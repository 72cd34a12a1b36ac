"""Write the detections of georeferenced rasters as a GeoJSON feature collection (RFC 7946)."""

import json
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from skyablate.data.sidecars import can_have_georeferencing
from skyablate.records import Detections

GEOJSON_FILE = "detections.geojson"
COORDINATE_DECIMALS = 9  # 0.1 mm; close-range surveys have pixels of 1 mm


class RasterFeatures(NamedTuple):
    image: str
    detections: Detections
    rings: np.ndarray  # (n, 5, 2): the closed, counterclockwise outline of each box, in longitude and latitude


def locate_detections(path: Path, name: str, detections: Detections) -> RasterFeatures | str | None:
    """Return the features of the image `path`, or a notice if it has no coordinate reference system.

    Return None if it is not georeferenced at all.
    """
    if not can_have_georeferencing(path):
        return None
    from skyablate.data.georeferencing import Georeferencing  # imported lazily, because it loads GDAL

    georeferencing = Georeferencing(path)
    if not georeferencing.has_transform:
        return None
    if not georeferencing.has_crs:
        return f"{path} has map coordinates but no coordinate reference system, so it is not in {GEOJSON_FILE}."
    corners = detections.boxes[:, [0, 1, 0, 3, 2, 3, 2, 1]].reshape(-1, 2)
    rings = (georeferencing.to_wgs84(corners) if len(corners) else corners).reshape(-1, 4, 2)[:, [0, 1, 2, 3, 0]]
    # All corners stay on the first one's side of the antimeridian, or else the polygon would span the globe.
    rings[:, 0, 0] -= 360 * np.round(rings[:, 0, 0] / 360)
    rings[..., 0] -= 360 * np.round((rings[..., 0] - rings[:, :1, 0]) / 360)
    first_edge, second_edge = rings[:, 1] - rings[:, 0], rings[:, 2] - rings[:, 1]
    is_clockwise = first_edge[:, 0] * second_edge[:, 1] < first_edge[:, 1] * second_edge[:, 0]
    rings[is_clockwise] = rings[is_clockwise, ::-1]
    return RasterFeatures(name, detections, rings.round(COORDINATE_DECIMALS))


def write_geojson(path: Path, rasters: Sequence[RasterFeatures], class_names: Sequence[str]) -> None:
    """Write one polygon per detection, with the properties `image`, `class` and `score`."""
    with path.open("w", encoding="utf-8") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        separator = "\n"
        for image, detections, rings in rasters:
            for label, score, ring in zip(detections.labels, detections.scores.round(5).tolist(), rings, strict=True):
                properties = {"image": image, "class": class_names[label], "score": score}
                geometry = _make_geometry(ring)
                file.write(separator + json.dumps({"type": "Feature", "properties": properties, "geometry": geometry}))
                separator = ",\n"
        file.write("\n]}\n")


def _make_geometry(ring: np.ndarray) -> dict[str, Any]:
    """Return the polygon `ring` (5, 2), or its two parts if it crosses the antimeridian (RFC 7946, 3.1.9)."""
    if np.abs(ring[:, 0]).max() <= 180:
        return {"type": "Polygon", "coordinates": [ring.tolist()]}
    ring = np.column_stack([ring[:, 0] % 360, ring[:, 1]])
    parts = [[part] for side in (-1, 1) if (part := _clip_at_antimeridian(ring, side))]
    if len(parts) == 1:  # an edge lies on the antimeridian
        return {"type": "Polygon", "coordinates": parts[0]}
    return {"type": "MultiPolygon", "coordinates": parts}


def _clip_at_antimeridian(ring: np.ndarray, side: int) -> list[list[float]]:
    """Return the closed part of `ring`, whose longitudes are from 0 to 360, west (-1) or east (1) of 180 degrees."""
    if (side * (ring[:, 0] - 180)).max() <= 0:
        return []
    points = []
    for start, end in pairwise(ring):
        if side * (start[0] - 180) >= 0:
            points.append(start)
        if (start[0] - 180) * (end[0] - 180) < 0:
            points.append(start + (end - start) * (180 - start[0]) / (end[0] - start[0]))
    return (np.array([*points, points[0]]) - (360 * (side > 0), 0)).round(COORDINATE_DECIMALS).tolist()
