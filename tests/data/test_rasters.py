"""The conversion of TIFF files and 16-bit PNG files to 8-bit RGB, against values calculated by hand."""

import os

import cv2
import numpy as np
import pytest
import rasterio
from PIL import ExifTags, Image, ImageOps

from raster_files import write_tiff
from skyablate.config.schema import RasterSettings, Settings
from skyablate.data.decoding import decode_image, is_decodable
from skyablate.data.image_cache import ResizedImageCache
from skyablate.data.images import describe_conversion, describe_images
from skyablate.data.preprocessing import Preprocessor
from skyablate.data.raster_reader import RasterReader
from skyablate.data.raster_windows import WindowReader
from skyablate.data.tiff import TiffFile
from skyablate.errors import SkyablateError
from skyablate.runs.job import JobFactory
from support import compose_settings

LEGACY = RasterSettings(scaling="legacy")
RGB = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)
RGB[:4, :4], RGB[:4, 4:8] = 0, 255


def make_thermal_scene():
    """Return gray levels: a ramp from 0 to 63, and a warm object of 255 that covers 0.4% of the image."""
    scene = np.tile(np.arange(64), (64, 1))
    scene[30:34, 30:34] = 255
    return scene


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "int32", "float32", "float64"])
@pytest.mark.parametrize(
    "options",
    [
        {"compress": "zstd"},
        {"interleave": "band", "compress": "lzw"},
        {"tiled": True, "blockxsize": 16, "blockysize": 16, "compress": "deflate", "interleave": "band"},
        {"bigtiff": "yes", "endianness": "big", "compress": "lerc"},
    ],
    ids=["zstd", "planar", "tiled", "bigtiff"],
)
def test_decode_image_reads_five_bands_in_every_layout_and_type(tmp_path, capfd, dtype, options):
    bands = np.dstack([RGB, RGB[..., :2] // 2]).astype(dtype)
    path = write_tiff(tmp_path / "a.tif", bands if dtype == "uint8" else bands * 10 + 3000, **options)
    np.testing.assert_array_equal(decode_image(path), RGB)
    np.testing.assert_array_equal(decode_image(path, RasterSettings(bands=[3, 1, 2])), RGB[..., [2, 0, 1]])
    np.testing.assert_array_equal(decode_image(path, RasterSettings(bands=2)), RGB[..., [1, 1, 1]])
    assert (describe_images([path])[0].size, is_decodable(path), capfd.readouterr().err) == ((56, 40), True, "")


def test_decode_image_finds_color_bands_by_description_and_names_a_missing_band(tmp_path):
    path = write_tiff(tmp_path / "a.tif", RGB[..., [2, 1, 0, 0, 1]], descriptions=("Blue", "Green", "Red", "a", "b"))
    np.testing.assert_array_equal(decode_image(path), RGB)
    with pytest.raises(SkyablateError, match=r"raster.bands=\[6\], but the last band of .*a.tif is 5"):
        is_decodable(path, RasterSettings(bands=[6]))


@pytest.mark.parametrize(
    ("name", "dtype", "fill", "nodata"),
    [
        ("declared.tif", "float32", 28_900, 28_900),
        ("declared.tif", "int32", -5, -5),
        ("lowest.tif", "float64", np.finfo(float).min, np.finfo(float).min),
        ("nan.tif", "float32", np.nan, None),
        ("undeclared.tif", "float32", -9999, None),
        ("undeclared.png", "uint16", 0, None),
    ],
)
def test_decode_image_keeps_thermal_contrast_despite_margin_and_dead_pixels(tmp_path, name, dtype, fill, nodata):
    expected = make_thermal_scene()
    values = (29_000 + 4 * expected).astype(dtype)
    values[:16], expected[:16] = fill, 0
    values[40, 40], expected[40, 40] = 16_383, 0
    values[50:52, 20:22], expected[50:52, 20:22] = 60_000, 255
    values[16:, 63], expected[16:, 63] = 50_000, 255
    if name.endswith("png"):
        Image.fromarray(values).save(tmp_path / name)
    else:
        write_tiff(tmp_path / name, values, nodata=nodata)
    np.testing.assert_array_equal(decode_image(tmp_path / name), np.dstack([expected] * 3))


def test_decode_image_applies_a_fixed_range_and_the_legacy_range(tmp_path):
    path = write_tiff(tmp_path / "a.tif", np.array([[-100, 10, 21, 45, 155]], np.float32), nodata=-100)
    assert decode_image(path, RasterSettings(scaling=[15, 45]))[0, :, 0].tolist() == [0, 0, 51, 255, 255]
    assert decode_image(path, LEGACY)[0, :, 0].tolist() == [0, 110, 121, 145, 255]


def test_decode_image_hides_only_fully_transparent_pixels(tmp_path):
    alpha = np.full(RGB.shape[:2], 15, np.uint8)
    alpha[30:] = 0
    path = write_tiff(tmp_path / "a.tif", np.dstack([RGB, alpha]), photometric="rgb", alpha="yes")
    masked_path = write_tiff(tmp_path / "b.tif", RGB, mask=alpha > 0)
    for file in (path, masked_path):
        np.testing.assert_array_equal(decode_image(file), RGB * (alpha[..., None] > 0))
    np.testing.assert_array_equal(decode_image(path, RasterSettings(bands=[4, 1, 2])), np.dstack([alpha, RGB[..., :2]]))
    np.testing.assert_array_equal(decode_image(path, LEGACY), cv2.imread(str(path), cv2.IMREAD_COLOR_RGB))


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "CMYK"])
def test_decode_image_agrees_with_pillow_on_ordinary_tiffs(tmp_path, mode):
    (image := Image.fromarray(RGB).convert(mode)).save(tmp_path / "a.tif")
    np.testing.assert_array_equal(decode_image(tmp_path / "a.tif"), image.convert("RGB"))
    assert describe_images([tmp_path / "a.tif"])[0].raster_keys == "bands"


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_file_applies_the_orientation_tag_to_pixels_and_points(tmp_path, orientation):
    image = Image.fromarray(RGB)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    image.save(tmp_path / "a.tif", exif=image.getexif())
    np.testing.assert_array_equal(upright := decode_image(tmp_path / "a.tif"), ImageOps.exif_transpose(image))
    with TiffFile(tmp_path / "a.tif") as file:
        x, y = file.to_stored_points(np.array([12.5, 9.5])).astype(int)
    assert RGB[y, x].tolist() == upright[9, 12].tolist()


@pytest.mark.parametrize("name", ["zip+s3:a?b#c!.tif", "misnamed.jpg", os.fsdecode(b"caf\xe9.tif")], ids=ascii)
def test_decode_image_reads_a_tiff_of_any_name(tmp_path, name):
    np.testing.assert_array_equal(decode_image(write_tiff(tmp_path / "a.tif", RGB).rename(tmp_path / name)), RGB)


def test_decode_image_opens_no_other_driver(tmp_path):
    path = write_tiff(tmp_path / "a.tif", RGB)
    source = f"<SimpleSource><SourceFilename>{path}</SourceFilename></SimpleSource>"
    band = f'<VRTRasterBand dataType="Byte" band="1">{source}</VRTRasterBand>'
    (tmp_path / "b.tif").write_text(f'<VRTDataset rasterXSize="56" rasterYSize="40">{band}</VRTDataset>')
    with pytest.raises(SkyablateError, match="not an image"):
        decode_image(tmp_path / "b.tif")
    (tmp_path / "b.tif").rename(tmp_path / "a.tif.msk")
    with pytest.raises(SkyablateError, match=r"a\.tif\.msk is .* not an image"):
        decode_image(path)


def test_decode_image_applies_sidecar_masks_and_nodata_and_the_cache_key_follows(tmp_path):
    def read_key(raster=None):
        return describe_conversion(describe_images([path]), raster or RasterSettings())

    temperatures = np.tile(np.linspace(10, 20, 56, dtype=np.float32), (40, 1))
    temperatures[:8] = -50
    expected = decode_image(write_tiff(tmp_path / "declared.tif", temperatures, nodata=-50))
    path, metadata_path = write_tiff(tmp_path / "a.tif", temperatures), tmp_path / "a.tif.aux.xml"
    keys = [read_key()]
    metadata_path.write_text("<PAMDataset/>")
    assert read_key() == keys[0] and not np.array_equal(decode_image(path), expected)
    band = '<PAMRasterBand band="1"><NoDataValue>-50</NoDataValue></PAMRasterBand>'
    metadata_path.write_text(f"<PAMDataset>{band}</PAMDataset>")
    np.testing.assert_array_equal(decode_image(path), expected)
    keys.append(read_key())
    metadata_path.unlink()
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        write_tiff(path, temperatures, mask=temperatures > 0)
    assert (tmp_path / "a.tif.msk").is_file()
    np.testing.assert_array_equal(decode_image(path), expected)
    assert (len({*keys, read_key()}), read_key(LEGACY)) == (3, "")
    write_tiff(tmp_path / "a.tif.msk", np.zeros((40, 56), np.uint8))
    assert (decode_image(path).max(), decode_image(path, LEGACY).max()) == (0, 255)
    write_tiff(tmp_path / "a.tif.msk", RGB[:9, :, 0])
    with pytest.raises(SkyablateError, match="differs in size"):
        decode_image(path)


def test_decode_image_prints_no_warning_for_a_png_color_profile(tmp_path, capfd):
    Image.fromarray(RGB).save(tmp_path / "a.png", icc_profile=b"x" * 200)
    np.testing.assert_array_equal(decode_image(tmp_path / "a.png"), RGB)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
@pytest.mark.parametrize("byte_count", [6, 100, 3000])
def test_decode_image_names_a_truncated_file_and_prints_nothing(tmp_path, capfd, name, byte_count):
    Image.fromarray(RGB).save(path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(SkyablateError, match=f"{name} is truncated"):
        decode_image(path)
    assert (is_decodable(path), capfd.readouterr().err) == (False, "")


@pytest.mark.parametrize("options", [{"tiled": True}, {"blockysize": 7}], ids=["tiled", "striped"])
def test_window_reader_decodes_each_pixel_once_with_one_scaling(tmp_path, monkeypatch, options):
    monkeypatch.setattr("skyablate.data.raster_reader.STRIP_CHUNK_PIXELS", 50_000)
    expected = np.add.outer(np.arange(700) // 7, np.arange(1100) // 7).clip(max=255)
    path = write_tiff(tmp_path / "a.tif", (5000 + 3 * expected).astype(np.uint16), **options)
    with TiffFile(path) as file:
        reader = WindowReader(RasterReader(file, RasterSettings()), (1100, 700))
        windows = record_reads(monkeypatch)
        for top, left in np.ndindex(3, 5):
            region = reader.read_window(200 * left, 200 * top, 200 * left + 300, 200 * top + 300)
            np.testing.assert_array_equal(region.pixels[..., 0], expected[200 * top :, 200 * left :][:300, :300])
    assert sum(window.width * window.height for window in windows) == expected.size
    np.testing.assert_array_equal(reader.preview.pixels[..., 1], expected)


def record_reads(monkeypatch):
    windows, read_bands = [], TiffFile.read_bands

    def read_and_record(file, bands, window):
        windows.append(window)
        return read_bands(file, bands, window)

    monkeypatch.setattr(TiffFile, "read_bands", read_and_record)
    return windows


@pytest.mark.parametrize(
    ("options", "read_count"),
    [({"nodata": 0, "sparse_ok": True}, 1), ({"nodata": 0}, 2), ({"mask": True}, 1), ({"alpha": "yes"}, 2)],
    ids=["sparse", "compressed", "mask", "alpha"],
)
def test_raster_reader_skips_nodata_without_decoding_it(tmp_path, monkeypatch, options, read_count):
    pixels = np.zeros((1024, 1536, 4 if "alpha" in options else 3), np.uint8)
    pixels[1000, 1500] = 9
    options = {"mask": pixels[..., 0] > 0} if "mask" in options else options
    path = write_tiff(tmp_path / "a.tif", pixels, tiled=True, compress="zstd", photometric="rgb", **options)
    windows = record_reads(monkeypatch)
    np.testing.assert_array_equal(decode_image(path), pixels[..., :3])
    assert len(windows) == read_count


def plan_job(root, *overrides):
    settings = compose_settings("data=yolo", f"data.root={root}", "resolution=native", *overrides)
    job = JobFactory()("", "", settings)
    return job.run.path.name, ResizedImageCache(job.train, Preprocessor(settings))[0]


@pytest.mark.parametrize(
    ("name", "dtype", "affected_keys"),
    [
        ("a.png", "uint8", ""),
        ("a.tif", "uint8", "bands"),
        ("a.png", "uint16", "scaling"),
        ("a.tif", "uint16", "bands scaling"),
    ],
)
def test_run_id_and_image_cache_depend_on_the_conversion_only_where_it_changes_pixels(
    tmp_path, name, dtype, affected_keys
):
    for split, pixels in (("train", RGB), ("val", RGB[::-1])):
        (tmp_path / split).mkdir()
        cv2.imwrite(str(tmp_path / split / f"{split}{name}"), pixels.astype(dtype))
        (tmp_path / split / f"{split}a.txt").write_text("0 0.5 0.5 0.5 0.5")
    default_id, default_pixels = plan_job(tmp_path)
    for key, value in (("bands", "[3,2,1]"), ("scaling", "[0,1000]")):
        run_id, pixels = plan_job(tmp_path, f"raster.{key}={value}")
        assert (run_id != default_id) == (not np.array_equal(pixels, default_pixels)) == (key in affected_keys)


def test_settings_without_a_stored_conversion_keep_the_legacy_one():
    values = compose_settings().model_dump()
    assert values.pop("raster") == RasterSettings().model_dump()
    assert Settings.from_stored_dict(values, "").raster == LEGACY


@pytest.mark.parametrize(
    "values", [{"bands": [1, 2]}, {"bands": [0]}, {"scaling": [9, 1]}, {"scaling": "linear"}], ids=str
)
def test_raster_settings_name_the_invalid_key(values):
    with pytest.raises(SkyablateError, match=f"^{next(iter(values))}"):
        RasterSettings.from_dict(values)
