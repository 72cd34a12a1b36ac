"""Orthomosaics and label outputs through `predict`, with a stub backend that detects planted objects exactly."""

import json
import math
import zipfile
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.windows import Window

from raster_files import create_tiff, write_tiff
from skyablate.data.preprocessing import Preprocessor
from skyablate.data.readers import coco, yolo
from skyablate.errors import SkyablateError
from skyablate.inference import prediction_loop
from skyablate.inference.backends.base import InferenceBackend
from skyablate.inference.class_filter import resolve_class_indices
from skyablate.inference.label_writers import check_label_outputs
from skyablate.inference.large_images import select_tiling
from skyablate.inference.loading import ModelSource
from skyablate.inference.prediction_loop import PredictionOptions, predict_sources
from skyablate.inference.predictor import Predictor
from skyablate.inference.sources import plan_sources
from skyablate.inference.tiling import Tiling
from skyablate.utils.progress import Reporter
from support import compose_settings

SETTINGS = compose_settings("budget=paper", "resolution=128")
CLASSES = ("car", "tall truck")
PIXEL_METERS = 0.05
# Inside a tile, across tile edges, and at the raster's corner.
OBJECTS = [[20, 30, 44, 42], [118, 120, 134, 150], [400, 200, 430, 210], [680, 290, 700, 300]]


class WhitePatchBackend(InferenceBackend):
    """Detects white patches of at least 4 px. One that is taller than wide has class 1."""

    runtime, precision, device_description = "stub", "float32", "CPU"

    def __init__(self):
        super().__init__(32, SETTINGS.scoring)
        self.call_count = 0

    def to_input(self, batch):
        return batch

    def forward(self, inputs):
        self.call_count += 1
        stats = cv2.connectedComponentsWithStats(cv2.inRange(inputs[0], (255,) * 3, (255,) * 3))[2][1:]
        x, y, width, height = stats[stats[:, 2:4].min(axis=1) >= 4, :4].T
        scores = 0.9 * np.column_stack([width >= height, width < height])
        return np.column_stack([x, y, x + width, y + height])[None].astype(np.float32), scores[None]


@pytest.fixture
def backend(monkeypatch):
    backend = WhitePatchBackend()
    monkeypatch.setattr("skyablate.inference.predictor.load_backend", lambda *_: (backend, CLASSES))
    monkeypatch.setattr("skyablate.inference.predictor.accelerate_backend", lambda backend, *_: backend)
    return backend


def run_predict(source, directory, reporter=None, **options):
    options, sources = PredictionOptions(**options), plan_sources([source], directory, True)
    check_label_outputs(options.label_formats, sources, directory)
    summary = predict_sources(ModelSource("run", source, SETTINGS), sources, directory, options, reporter or Reporter())
    return summary, json.loads((directory / "detections.json").read_text())


def plant_objects(objects=OBJECTS, size=(700, 300)):
    pixels = np.full((size[1], size[0], 3), 60, np.uint8)
    for left, top, right, bottom in objects:
        pixels[top:bottom, left:right] = 255
    return pixels


def convert_utm_33n_to_degrees(easting, northing):
    """Invert the projection within 100 m of (500000, 5000000), which is 15 E, 45.153477183 N, without PROJ."""
    latitude, semi_major_axis, eccentricity_squared = 45.153477183, 6_378_137, 0.00669437999
    factor = 1 - eccentricity_squared * math.sin(math.radians(latitude)) ** 2
    parallel_radius = semi_major_axis / factor**0.5 * math.cos(math.radians(latitude))
    meridian_radius = semi_major_axis * (1 - eccentricity_squared) / factor**1.5
    offsets = (easting - 500_000) / parallel_radius, (northing - 5_000_000) / meridian_radius
    return np.degrees(offsets) / 0.9996 + (15, latitude)


def read_rings(directory):
    document = json.loads((directory / "detections.geojson").read_text())
    assert set(document) == {"type", "features"} and document["type"] == "FeatureCollection"
    assert all(feature["geometry"]["type"] == "Polygon" for feature in document["features"])
    rings = np.array([feature["geometry"]["coordinates"][0] for feature in document["features"]])
    np.testing.assert_array_equal(rings[:, 0], rings[:, -1])
    x, y = np.moveaxis(rings - rings[:, :1], -1, 0)
    assert ((x[:, :-1] * y[:, 1:] - x[:, 1:] * y[:, :-1]).sum(axis=1) > 0).all(), "RFC 7946: counterclockwise"
    return rings, [feature["properties"] for feature in document["features"]]


@pytest.mark.parametrize(
    ("degrees", "y_sign", "kind"),
    [(0, -1, "tags"), (35, -1, "tags"), (0, 1, "tags"), (35, -1, "control points"), (35, -1, "world file")],
)
def test_predict_geojson_lands_on_planted_objects(tmp_path, backend, degrees, y_sign, kind):
    transform = Affine.translation(500_010, 5_000_020) @ Affine.rotation(degrees)
    transform @= Affine.scale(PIXEL_METERS, y_sign * PIXEL_METERS)
    options = {"transform": transform} if kind == "tags" else {}
    if kind == "control points":
        options["gcps"] = [GroundControlPoint(y, x, *(transform @ (x, y))) for x in (0, 700) for y in (0, 300)]
    elif kind == "world file":
        terms = transform.a, transform.d, transform.b, transform.e, *(transform @ (0.5, 0.5))
        (tmp_path / "a.tfw").write_text("\n".join(map(str, terms)))
    path = write_tiff(tmp_path / "a.tif", plant_objects(), crs="EPSG:32633", tiled=True, **options)
    summary, rows = run_predict(path, tmp_path / "out")
    assert (summary["tiling"]["size"], sorted(row["box"] for row in rows)) == (128, OBJECTS)

    rings, properties = read_rings(tmp_path / "out")
    assert properties == [{"image": "a.tif", "class": row["class"], "score": 0.9} for row in rows]
    for ring, (left, top, right, bottom) in zip(rings, (row["box"] for row in rows), strict=True):
        for corner in ((left, top), (right, top), (right, bottom), (left, bottom)):
            offsets_meters = (ring - convert_utm_33n_to_degrees(*(transform @ corner))) * (78_600, 111_100)
            assert np.hypot(*offsets_meters.T).min() < 0.1 * PIXEL_METERS


@pytest.mark.parametrize(
    ("column", "expected"),
    [(410, [(179.99999, 180), (-180, -179.99998)]), (400, [(-180, -179.99997)]), (430, [(179.99997, 180)])],
)
def test_predict_geojson_splits_a_box_at_the_antimeridian(tmp_path, backend, column, expected):
    options = {"crs": "EPSG:4326", "transform": Affine(1e-6, 0, 180 - column * 1e-6, 0, -1e-6, -16)}
    run_predict(write_tiff(tmp_path / "a.tif", plant_objects(OBJECTS[2:3]), **options), tmp_path / "out")
    (feature,) = json.loads((tmp_path / "out/detections.geojson").read_text())["features"]
    assert feature["geometry"]["type"] == ("MultiPolygon" if len(expected) > 1 else "Polygon")
    for ring, (west, east) in zip(np.reshape(feature["geometry"]["coordinates"], (-1, 5, 2)), expected, strict=True):
        assert set(map(tuple, ring)) == {(x, y) for x in (west, east) for y in (-16.0002, -16.00021)}


@pytest.mark.parametrize(("name", "world_name"), [("a.png", "a.pgw"), ("a.JPG", "a.JGW")])
def test_predict_tiles_and_locates_a_png_or_jpeg_with_a_world_file(tmp_path, backend, name, world_name):
    pixels = np.where(plant_objects([[400, 200, 432, 216]]) == 255, np.uint8(255), np.uint8(0))
    Image.fromarray(pixels).save(tmp_path / name, quality=100)
    (tmp_path / world_name).write_text("0.001\n0\n0\n-0.001\n15.0005\n44.9995\n")
    (tmp_path / f"{name}.aux.xml").write_text("<PAMDataset><SRS>EPSG:4326</SRS></PAMDataset>")
    summary, _ = run_predict(tmp_path / name, tmp_path / "out")
    (ring,), _ = read_rings(tmp_path / "out")
    assert (summary["tiling"]["size"], *ring.min(axis=0), *ring.max(axis=0)) == (128, 15.4, 44.784, 15.432, 44.8)


def test_predict_removes_its_stale_geojson_and_keeps_the_users(tmp_path, backend):
    transform = Affine(1, 0, 500_000, 0, -1, 5_000_000)
    path = write_tiff(tmp_path / "a.tif", plant_objects([]), crs="EPSG:32633", transform=transform)
    run_predict(path, tmp_path / "out")
    assert json.loads((tmp_path / "out/detections.geojson").read_text())["features"] == []
    (reporter := Reporter()).report_message = (messages := []).append
    run_predict(write_tiff(path, plant_objects(), transform=transform), tmp_path / "out", reporter)
    assert not (tmp_path / "out/detections.geojson").exists()
    assert "no coordinate reference system" in messages[0]
    (tmp_path / "other").mkdir()
    (tmp_path / "other/detections.geojson").write_text("{}")
    with pytest.raises(SkyablateError, match="not an output of `predict`"):
        run_predict(path, tmp_path / "other")


@pytest.mark.slow
def test_predict_reads_a_sparse_raster_above_the_pixel_limit_by_windows(tmp_path, backend):
    with create_tiff(tmp_path / "a.tif", 20_000, 13_000, tiled=True, sparse_ok=True, nodata=0) as dataset:
        dataset.write(plant_objects().transpose(2, 0, 1), window=Window(19_000, 12_000, 700, 300))
    expected = np.add(OBJECTS, (19_000, 12_000) * 2).tolist()
    _, rows = run_predict(tmp_path / "a.tif", tmp_path / "out")
    assert sorted(row["box"] for row in rows) == expected
    assert backend.call_count <= 9 * 5  # of 25,000 tiles
    assert Image.open(tmp_path / "out/a.tif").size == (4096, 2662)

    result = Predictor(backend, CLASSES, SETTINGS)(tmp_path / "a.tif")
    assert (sorted(result.boxes.tolist()), result.size) == (expected, (20_000, 13_000))
    assert result.plot().crop((3880, 2440, 4060, 2540)).tobytes() != result.image[2440:2540, 3880:4060].tobytes()


def test_predict_keeps_more_detections_than_the_limit_of_one_input(tmp_path, backend):
    objects = [[x, y, x + 5, y + 4] for x in range(3, 690, 9) for y in range(3, 290, 9)]
    _, rows = run_predict(write_tiff(tmp_path / "a.tif", plant_objects(objects)), tmp_path / "out", tiling=Tiling(128))
    assert sorted(row["box"] for row in rows) == objects and len(objects) > SETTINGS.scoring.max_detections


def test_predict_drops_boxes_that_lie_on_nodata(tmp_path, backend):
    path = write_tiff(tmp_path / "a.tif", plant_objects([*OBJECTS, [208, 0, 350, 300]]), nodata=255)
    assert run_predict(path, tmp_path / "out", tiling=Tiling(128))[1] == []


def test_select_tiling_leaves_camera_frames_whole_and_enforces_the_limit(tmp_path):
    def select_for(width, height, **options):
        with create_tiff(tmp_path / "a.tif", width, height, sparse_ok=True, blockysize=256, **options):
            pass
        return select_tiling(tmp_path / "a.tif", None, Preprocessor(compose_settings("budget=paper")))

    transform = Affine.scale(2, -2)
    assert [select_for(4096, 3000), select_for(3200, 3200, transform=transform)] == [None, None]
    for size, expected in {(5472, 3648): None, (4100, 4100): Tiling(640), (8200, 5000): Tiling(640)}.items():
        Image.new("1", size).save(tmp_path / "a.png", compress_level=1)
        assert select_tiling(tmp_path / "a.png", None, Preprocessor(compose_settings("budget=paper"))) == expected
    assert select_for(6000, 4000) == select_for(3300, 3200, transform=transform) == Tiling(640)
    with pytest.raises(SkyablateError, match="100 billion pixels"):
        select_for(400_000, 260_000)


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos/day 2").mkdir(parents=True)
    for name, objects in {"a.png": [[20, 30, 44, 42], [60, 10, 70, 50]], "day 2/b.png": []}.items():
        Image.fromarray(plant_objects(objects, (128, 64))).save(tmp_path / "photos" / name)
    return tmp_path / "photos"


def test_predict_writes_labels_that_the_readers_read_back(photos, backend):
    directory = photos / "out"
    for _ in range(2):  # the second command must not take the first one's outputs as sources
        summary, _ = run_predict(photos, directory, label_formats=("yolo", "coco"))
    assert summary["frames"] == 2
    for name, reader in {"yolo": yolo, "coco": coco}.items():
        split = reader.read("val", str(directory / name), val_share=0)
        first, second = split.records
        assert (split.classes, len(second.boxes)) == (CLASSES, 0)
        order = np.argsort(first.labels)
        np.testing.assert_allclose(first.boxes[order], [[20, 30, 44, 42], [60, 10, 70, 50]], atol=1e-3)
    dataset = COCO(directory / "coco/annotations.json")
    assert [item["bbox"] for item in dataset.loadAnns(dataset.getAnnIds(catIds=2))] == [[60, 10, 10, 40]]
    with zipfile.ZipFile(directory / "yolo/cvat.zip") as archive:
        assert archive.read("train.txt") == b"obj_train_data/a.png\nobj_train_data/day 2/b.png\n"
        assert archive.read("obj.names") == b"car\ntall truck\n"
        assert b"0 0.25000000 0.56250000 0.18750000 0.18750000\n" in archive.read("obj_train_data/a.txt")


def test_predict_writes_video_frames_and_labels_that_the_readers_read_back(photos, tmp_path, backend):
    boxes = [[16 + 8 * index, 32, 48 + 8 * index, 48] for index in range(3)]
    with av.open(str(photos / "flight.mp4"), "w") as container:
        stream = container.add_stream("libx264rgb", 10, {"crf": "0", "preset": "ultrafast"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = 128, 64, "rgb24"
        for box in boxes:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(plant_objects([box], (128, 64)))))
        container.mux(stream.encode(None))
    for source in (photos, photos / "flight.mp4"):
        run_predict(source, tmp_path / "out", label_formats=("yolo", "coco"))
    for name, reader in {"yolo": yolo, "coco": coco}.items():
        records = reader.read("val", str(tmp_path / "out" / name), val_share=0).records
        assert [record.image.path.name for record in records] == [f"frame_00000{index}.jpg" for index in range(3)]
        np.testing.assert_allclose([record.boxes[0] for record in records], boxes, atol=1e-3)
        np.testing.assert_allclose(Image.open(records[2].image.path), plant_objects(boxes[2:], (128, 64)), atol=3)


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
def test_predict_keeps_finished_and_previous_outputs_after_an_interrupt(photos, backend, monkeypatch, interrupt):
    def interrupt_second_image(loop, source, result):
        if loop.frame_count:
            raise interrupt
        record_image(loop, source, result)

    monkeypatch.chdir(photos)
    directory, record_image = Path("out"), prediction_loop._PredictionLoop._record_image
    _, previous_rows = run_predict(photos, directory, classes=["car"])
    monkeypatch.setattr(prediction_loop._PredictionLoop, "_record_image", interrupt_second_image)
    for partial_directory in (directory / "interrupted-1", directory / "interrupted-2"):
        with pytest.raises(interrupt):
            run_predict(photos, directory)
        assert [path.name for path in partial_directory.rglob("*.png")] == ["a.png"]
        assert len(json.loads((partial_directory / "detections.json").read_text())) == 2
    assert json.loads((directory / "detections.json").read_text()) == previous_rows
    assert len(plan_sources([photos], directory, True)) == 2


def test_resolve_class_indices_accepts_a_tensor():
    assert resolve_class_indices(torch.tensor([1]), CLASSES) == resolve_class_indices(torch.tensor(1), CLASSES) == [1]


def test_predict_replaces_its_labels_but_not_corrected_ones(photos, tmp_path, backend):
    run_predict(photos, tmp_path / "out", label_formats=["yolo"])
    _, rows = run_predict(photos / "a.png", tmp_path / "out", label_formats=["yolo"], classes=["tall truck"])
    (label_path,) = (tmp_path / "out/yolo/labels").rglob("*.txt")
    assert ([row["class"] for row in rows], label_path.read_text()[:2]) == (["tall truck"], "1 ")
    label_path.write_text("")
    with pytest.raises(SkyablateError, match=r"a\.txt was edited"):
        run_predict(photos, tmp_path / "out", label_formats=["yolo"])
    (photos / "a.jpg").touch()
    with pytest.raises(SkyablateError, match="would share a YOLO label file"):
        run_predict(photos, tmp_path / "other", label_formats=["yolo"])


def test_predict_keeps_all_previous_outputs_after_a_write_error(photos, tmp_path, backend, monkeypatch):
    def read_outputs():
        return {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}

    def fail_to_write(label_format, directory, *_):
        raise OSError(28, "No space left on device", str(directory))

    run_predict(photos, tmp_path / "out", label_formats=["coco"])
    expected = read_outputs()
    monkeypatch.setattr(prediction_loop, "write_labels", fail_to_write)
    with pytest.raises(OSError) as error:
        run_predict(photos, tmp_path / "out", label_formats=["coco"], classes=["car"])
    assert (error.value.filename, read_outputs()) == (str(tmp_path / "out/coco"), expected)
