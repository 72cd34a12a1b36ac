"""Tiling with a stub backend that detects exactly the visible part of every object."""

import cv2
import numpy as np
import pytest

from skyablate.errors import SkyablateError
from skyablate.inference.backends.base import InferenceBackend
from skyablate.inference.predictor import Predictor
from skyablate.inference.tile_merging import merge_tiles
from skyablate.inference.tiling import NO_DETECTIONS, Tiling
from skyablate.ops.nms import batched_nms
from skyablate.records import Detections
from support import compose_settings

SETTINGS = compose_settings("budget=paper", "resolution=320")


class ColorPatchBackend(InferenceBackend):
    """Detects patches of at least 4 px with blue 255 and green 0. The red value identifies the object."""

    def __init__(self):
        super().__init__(32, SETTINGS.scoring)
        self.input_shapes = []

    def to_input(self, batch):
        return batch

    def forward(self, inputs):
        (image,) = inputs
        self.input_shapes.append(image.shape)
        is_object = cv2.inRange(image, (0, 0, 255), (255, 0, 255)) > 0
        patches = [cv2.boundingRect(np.uint8(is_object & (image[..., 0] == red))) for red in set(image[is_object, 0])]
        boxes = np.reshape([(x, y, x + w, y + h) for x, y, w, h in patches if min(w, h) >= 4], (1, -1, 4))
        return boxes.astype(np.float32), np.full((1, boxes.shape[1], 1), 0.9, np.float32)


def detect_tiled(size, objects, backend=None):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    for index, (left, top, right, bottom) in enumerate(objects):
        pixels[top:bottom, left:right] = 40 * index, 0, 255
    predictor = Predictor(backend or ColorPatchBackend(), ("car",), SETTINGS, Tiling(320))
    return sorted(predictor.detect_objects(pixels).boxes.tolist())


# In an image 832 px wide, tiles start at 0, 256 and 512.
@pytest.mark.parametrize(
    "objects",
    [
        pytest.param([(300, 100, 340, 120)], id="across a tile edge"),
        pytest.param([(270, 262, 300, 290)], id="in four tiles at once"),
        pytest.param([(290, 100, 320, 120), (320, 100, 350, 120)], id="two cars that touch at a tile edge"),
        pytest.param([(100, 100, 700, 450)], id="larger than a tile"),
        pytest.param([(100, 100, 700, 106)], id="longer than a tile and too thin for the full image"),
        pytest.param([(0, 0, 20, 20), (812, 556, 832, 576)], id="at the image borders"),
    ],
)
def test_tiling_returns_one_box_per_object_in_image_coordinates(objects):
    np.testing.assert_allclose(detect_tiled((832, 576), objects), objects, atol=3)


def test_tiling_runs_once_on_an_image_smaller_than_a_tile():
    backend = ColorPatchBackend()
    np.testing.assert_allclose(detect_tiled((200, 150), [(20, 30, 60, 50)], backend), [(20, 30, 60, 50)], atol=1)
    assert len(backend.input_shapes) == 1


@pytest.mark.slow
def test_tiling_keeps_small_objects_of_an_8000x6000_image():
    objects, backend = [(10, 5980, 22, 5990), (4000, 3000, 4012, 3020), (7988, 0, 8000, 12)], ColorPatchBackend()
    assert detect_tiled((8000, 6000), objects, backend) == [list(box) for box in objects]
    assert max(max(shape) for shape in backend.input_shapes) == 320


@pytest.mark.parametrize("seed", range(10))
def test_merge_tiles_reconstructs_disjoint_objects_from_fragments(seed):
    rng = np.random.default_rng(seed)
    width, height = rng.integers(150, 900, 2)
    tiling = Tiling(int(rng.integers(100, 400)), rng.uniform(0.1, 0.5))
    xs, ys = (np.unique([0, *rng.integers(side // 8, size=6) * 8, side // 8 * 8]) for side in (width, height))
    objects = np.array([(*a, *b) for a, b in _list_grid_cells(xs, ys)], float)
    windows = tiling.compute_windows(width, height)
    assert (windows.min(axis=0)[:2].tolist(), windows.max(axis=0)[2:].tolist()) == ([0, 0], [width, height])

    per_tile = []
    for window in windows:
        visible = objects.clip(np.tile(window[:2], 2), np.tile(window[2:], 2)) - np.tile(window[:2], 2)
        visible = visible[(visible[:, 2:] > visible[:, :2]).all(axis=1)]
        per_tile.append(Detections(visible, rng.uniform(0.5, 1, len(visible)), np.zeros(len(visible), int)))
    assert sorted(merge_tiles(windows, per_tile, NO_DETECTIONS, 0.6).boxes.tolist()) == sorted(objects.tolist())


def test_merge_tiles_takes_only_objects_larger_than_the_overlap_from_the_full_image():
    windows = Tiling(320).compute_windows(832, 576)
    cars, cluster, truck = [[20, 20, 40, 30], [50, 20, 70, 30]], [18, 18, 72, 32], [400, 100, 480, 130]
    first_tile = Detections(np.array(cars, float), np.full(2, 0.9), np.zeros(2, int))
    full_image = Detections(np.array([cluster, truck], float), np.full(2, 0.8), np.zeros(2, int))
    assert merge_tiles(
        windows, [first_tile, *[NO_DETECTIONS] * (len(windows) - 1)], full_image, 0.6
    ).boxes.tolist() == [*cars, truck]


@pytest.mark.parametrize("seed", range(5))
def test_merge_tiles_suppresses_the_same_boxes_as_opencv(seed):
    rng = np.random.default_rng(seed)
    corners, sides = rng.uniform(0, 200, (600, 2)), np.exp(rng.uniform(2, 5, (600, 2)))
    detections = Detections(np.hstack([corners, corners + sides]), np.linspace(1, 0, 600), rng.integers(3, size=600))
    nms_iou = rng.uniform(0.1, 0.5)
    merged = merge_tiles(np.array([[0, 0, 400, 400]]), [detections], NO_DETECTIONS, nms_iou)
    np.testing.assert_array_equal(
        merged.boxes, detections.boxes[batched_nms(detections.boxes, detections.labels, nms_iou)]
    )


@pytest.mark.slow
def test_merge_tiles_handles_a_survey_with_160_000_objects():
    windows = Tiling(640).compute_windows(16_000, 16_000)
    starts = np.arange(5, 16_000, 40)
    per_tile = []
    for left, top, right, bottom in windows:
        xs, ys = starts[(starts > left - 30) & (starts < right)], starts[(starts > top - 30) & (starts < bottom)]
        corners = np.stack(np.meshgrid(xs - left, ys - top), axis=-1).reshape(-1, 2)
        boxes = np.hstack([corners, corners + 30]).clip(0, 640).astype(float)
        per_tile.append(Detections(boxes, np.full(len(boxes), 0.9), np.zeros(len(boxes), int)))
    boxes = merge_tiles(windows, per_tile, NO_DETECTIONS, 0.45).boxes
    assert len(np.unique(boxes[:, 0] * 16_000 + boxes[:, 1])) == len(boxes) == 160_000
    assert (boxes[:, 2:] - boxes[:, :2] == 30).all()


def _list_grid_cells(xs, ys):
    return [((xs[i], ys[j]), (xs[i + 1], ys[j + 1])) for i in range(len(xs) - 1) for j in range(len(ys) - 1)]


def test_tiling_rejects_invalid_size_overlap_and_tile_count():
    with pytest.raises(SkyablateError, match="at least 64"):
        Tiling(8)
    with pytest.raises(SkyablateError, match="overlap must be"):
        Tiling(640, 20)
    with pytest.raises(SkyablateError, match="over 2,000,000 tiles"):
        Tiling(64).compute_windows(80_000, 70_000)
