"""Measure the peak memory of `skyablate predict` on a 2-gigapixel tiled GeoTIFF, and its time against valid pixels.

The rasters have the same size. Their valid pixels are a band of rows across the whole width, which needs the most
memory. The other blocks are stored as compressed nodata, as photogrammetry programs write them.
"""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio
from measuring import measure_resident_memory
from peer import SKYABLATE, get_data_name
from rasterio.windows import Window
from tiling import build_tiling_parser, prepare_inputs

BLOCK_SIDE, PIXEL_METERS = 512, 0.03


def write_orthomosaic(path: Path, side: int, valid_row_count: int, scenes: list[np.ndarray]) -> None:
    """Write a square RGB raster in UTM. GDAL fills the blocks that are not written with nodata."""
    transform = rasterio.Affine(PIXEL_METERS, 0, 500_000, 0, -PIXEL_METERS, 5_000_000)
    layout = {"tiled": True, "blockxsize": BLOCK_SIDE, "blockysize": BLOCK_SIDE, "bigtiff": "yes"}
    options = {"crs": "EPSG:32633", "transform": transform, "nodata": 0, "compress": "zstd", "zstd_level": 1, **layout}
    row = np.hstack([scene[:BLOCK_SIDE] for scene in scenes]).clip(min=1).transpose(2, 0, 1)
    with rasterio.open(path, "w", "GTiff", side, side, 3, dtype="uint8", **options) as dataset:
        for top in range(0, valid_row_count, BLOCK_SIDE):
            bands = row[:, : valid_row_count - top].take(range(top, top + side), axis=2, mode="wrap")
            dataset.write(bands, window=Window(0, top, side, bands.shape[1]))


def main() -> None:
    parser = build_tiling_parser(__doc__)
    parser.add_argument("--side", type=int, default=45_056)
    parser.add_argument("--valid-fractions", type=float, nargs="+", default=[0.06, 0.12, 0.24])
    parser.add_argument("--tile", type=int, default=1360, help="the default is the size of a VisDrone image")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        scenes = prepare_inputs(options, directory)
        print(f"{options.side**2 / 1e9:.2f} gigapixels, {get_data_name(options)}, tiles of {options.tile} px.")
        print(f"{'valid, Mpx':>10}{'seconds':>9}{'s/Gpx':>8}{'total, s':>10}{'peak, GB':>10}{'boxes':>9}")
        for fraction in options.valid_fractions:
            valid_row_count = round(fraction * options.side)
            write_orthomosaic(directory / "survey.tif", options.side, valid_row_count, scenes)
            command = [SKYABLATE, "predict", "model.pt", "survey.tif", "--tile", str(options.tile), "--out", "out"]
            start_time = time.perf_counter()
            output, gigabytes = measure_resident_memory([*command, "--json"], directory)
            total, result = time.perf_counter() - start_time, json.loads(output)
            gigapixels = valid_row_count * options.side / 1e9
            print(
                f"{1000 * gigapixels:10.0f}{result['seconds']:9.1f}{result['seconds'] / gigapixels:8.0f}{total:10.1f}"
                f"{gigabytes:10.2f}{result['detections']:9,}  {result['runtime']}, {result['precision']}",
                flush=True,
            )


if __name__ == "__main__":
    main()
