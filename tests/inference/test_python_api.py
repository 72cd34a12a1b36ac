import io
import pickle
import runpy
import threading
import weakref
from itertools import count, islice
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import skyablate as api
from skyablate.errors import SkyablateError
from skyablate.inference import results as results_module
from skyablate.inference.backends.base import InferenceBackend
from skyablate.inference.predictor import Predictor
from skyablate.inference.tiling import Tiling
from support import compose_settings

CLASSES = ("car", "van", "person")
EXAMPLE = Path(__file__).parents[2] / "examples" / "count_vehicles" / "count_vehicles.py"


class PrimaryColorBackend(InferenceBackend):
    """Detects red, green and blue patches as class 0, 1 and 2, at scores 0.7, 0.8 and 0.9. Other classes get 0.5."""

    runtime = device_description = precision = "test"

    def __init__(self, prefers_batches=False, **scoring):
        scoring = {"min_confidence": 0.25, "several_classes": False, **scoring}
        super().__init__(32, compose_settings().scoring.model_copy(update=scoring))
        self.prefers_batches, self.batch_sizes = prefers_batches, []

    def to_input(self, batch):
        return batch

    def forward(self, inputs):
        self.batch_sizes.append(len(inputs))
        boxes, scores = np.zeros((len(inputs), 16, 4)), np.zeros((len(inputs), 16, 3))
        for index, image in enumerate(inputs):
            masks = [np.uint8((image[..., label] > 200) & (image.sum(axis=2) < 380)) for label in range(3)]
            patches = [
                (label, *row[:4]) for label in range(3) for row in cv2.connectedComponentsWithStats(masks[label])[2][1:]
            ]
            for prior, (label, x, y, width, height) in enumerate(patches):
                boxes[index, prior], scores[index, prior] = (x, y, x + width, y + height), 0.5
                scores[index, prior, label] = 0.7 + label / 10
        return boxes, scores


def make_predictor(tiling=None, **options):
    return Predictor(PrimaryColorBackend(**options), CLASSES, compose_settings("resolution=native"), tiling)


def make_image(left, height=40, labels=(0,)):
    pixels = np.zeros((height, 96, 3), np.uint8)
    for label in labels:
        pixels[10 * label + 2 : 10 * label + 10, left : left + 8, label] = 255
    return pixels


def write_video(path, frames):
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264rgb", 10, {"crf": "0", "preset": "ultrafast"})
        codec = stream.codec_context
        (codec.height, codec.width), codec.pix_fmt = frames[0].shape[:2], "rgb24"
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode(None))
    return path


def list_left_edges(results):
    return [result.boxes[0, 0] for result in results]


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "flight.MP4", [make_image(left) for left in range(80)])


@pytest.mark.parametrize("options", [{}, {"prefers_batches": True}, {"tiling": Tiling(64)}])
def test_predictor_yields_mixed_sources_in_order(tmp_path, options):
    (tmp_path / "day 2").mkdir()
    Image.fromarray(make_image(1)).save(tmp_path / "a.png")
    Image.fromarray(make_image(2, height=70)).save(tmp_path / "b.png")
    video = write_video(tmp_path / "day 2" / "c.mp4", [make_image(3), make_image(4)])
    tensor = torch.from_numpy(np.stack([make_image(5), make_image(6)])).permute(0, 3, 1, 2)
    source = [str(tmp_path), tensor / 255, tensor[0], make_image(7)[None], Image.fromarray(make_image(8))]
    predictor = make_predictor(**options)
    results = list(predictor(source))
    assert [result.boxes.tolist() for result in results] == [[[x, 2, x + 8, 10]] for x in (1, 2, 3, 4, 5, 6, 5, 7, 8)]
    assert [(result.source, result.frame, result.time, result.size) for result in results[1:5]] == [
        (tmp_path / "b.png", None, None, (96, 70)),
        (video, 0, 0, (96, 40)),
        (video, 1, 0.1, (96, 40)),
        (None, None, None, (96, 40)),
    ]
    if "prefers_batches" in options:
        assert sorted(predictor.backend.batch_sizes) == [1, 1, 7]


def test_predictor_returns_one_result_for_one_image_and_predict_always_iterates():
    predictor = make_predictor()
    assert isinstance(predictor(make_image(3)), api.Found)
    assert list_left_edges(predictor.predict(make_image(3))) == [3]


@pytest.mark.parametrize("prefers_batches", [False, True])
def test_predictor_is_lazy_and_stops_its_threads_on_break(video_path, prefers_batches):
    predictor, threads = make_predictor(prefers_batches=prefers_batches), set(threading.enumerate())
    predictor(video_path)
    assert not predictor.backend.batch_sizes
    for _ in predictor(video_path):
        break
    assert 1 <= len(predictor.backend.batch_sizes) <= 5
    assert set(threading.enumerate()) <= threads


def test_predictor_does_not_read_ahead_of_an_endless_stream():
    buffer, positions = make_image(0), count()

    def read_camera():
        for left in positions:
            buffer[:] = make_image(left)
            yield buffer

    assert list_left_edges(islice(make_predictor(prefers_batches=True)(read_camera()), 3)) == [0, 1, 2]
    assert next(positions) == 3


@pytest.mark.parametrize("prefers_batches", [False, True])
def test_predictor_raises_at_an_unreadable_file_or_skips_it(tmp_path, prefers_batches):
    for left, name in enumerate(["a.png", "d.png"]):
        Image.fromarray(make_image(left)).save(tmp_path / name)
    for name in ("b.jpg", "c.mp4"):
        (tmp_path / name).write_text("not media")
    predictor = make_predictor(prefers_batches=prefers_batches)
    results = predictor(tmp_path)
    assert next(results).source.name == "a.png"
    with pytest.raises(SkyablateError, match=r"b\.jpg"):
        next(results)
    with pytest.warns(UserWarning, match=r"b\.jpg|c\.mp4") as records:
        assert list_left_edges(predictor(tmp_path, skip_unreadable=True)) == [0, 1]
    assert len(records) == 2


def test_predictor_yields_a_truncated_video_before_raising(tmp_path, video_path):
    (tmp_path / "cut.mp4").write_bytes(video_path.read_bytes()[:-1000])
    results = []
    with pytest.raises(SkyablateError, match=r"cut\.mp4 is truncated"):
        results.extend(make_predictor()(tmp_path / "cut.mp4"))
    assert 10 < len(results) < 80


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (torch.full((1, 3, 8, 8), -2.0), {}, "from 0 to 1, not from -2"),
        (torch.full((1, 3, 8, 8), torch.nan), {}, "from 0 to 1"),
        (torch.zeros(1, 8, 8, 3), {}, r"shape \(3, height, width\)"),
        (["missing.mp4"], {}, "no file or directory missing.mp4"),
        (None, {}, "not NoneType"),
        (make_image(0), {"classes": "cars"}, "Did you mean 'car'"),
        (make_image(0), {"classes": [-1]}, "from 0 to 2"),
        (make_image(0), {"classes": []}, "is empty"),
        (make_image(0), {"confidence": 25}, "from 0 to 1"),
    ],
)
def test_predictor_rejects_invalid_arguments(source, options, message):
    with pytest.raises(SkyablateError, match=message):
        list(make_predictor().predict(source, **options))


@pytest.mark.parametrize("classes", ["car", 0, ["0"], np.array([0]), {"car", 0}])
def test_class_filter_precedes_the_detection_limit(classes):
    predictor, image = make_predictor(max_detections=1), make_image(5, labels=range(3))
    assert predictor(image, classes=classes).names == ("car",)
    assert predictor(image).names == ("person",)


def test_class_filter_does_not_relabel_a_box_with_its_second_class():
    image = make_image(5, labels=[1])
    assert make_predictor()(image, classes="car").names == ()
    assert make_predictor(several_classes=True)(image, classes="car").names == ("car",)


def test_predictor_confidence_applies_to_one_call():
    predictor, image = make_predictor(), make_image(5, labels=range(3))
    assert predictor(image, confidence=0.75, classes=["car", "van"]).names == ("van",)
    assert len(predictor(image)) == 3


def test_found_releases_old_pixels_and_decodes_them_again(video_path, tmp_path, monkeypatch):
    monkeypatch.setattr(results_module, "MAX_RETAINED_BYTES", 10 * make_image(0).nbytes)
    Image.fromarray(make_image(9)).save(tmp_path / "a.png")
    results, references = [], []
    for result in make_predictor()([make_image(0), tmp_path / "a.png", video_path]):
        results.append(result)
        references.append(weakref.ref(result.image))
    assert sum(reference() is not None for reference in references) <= 11
    for frame in (7, 8, 8, 30, 0):
        np.testing.assert_array_equal(results[2 + frame].image, make_image(frame))
    np.testing.assert_array_equal(results[1].image, make_image(9))
    assert results[0]._repr_jpeg_() is None
    with pytest.raises(SkyablateError, match=r"model\.draw"):
        results[0].plot()


def test_found_displays_itself_and_pickles_without_pixels(video_path):
    predictor = make_predictor()
    result = next(predictor(video_path))
    assert repr(result) == f"<Found 1 car in {video_path}, frame 0>"
    np.testing.assert_array_equal(result.plot(), predictor.draw(make_image(0), result))
    np.testing.assert_array_equal(result.image, make_image(0))
    assert Image.open(io.BytesIO(result._repr_jpeg_())).size == (96, 40)
    assert len(content := pickle.dumps(result)) < 2000
    assert pickle.loads(content).boxes.tolist() == [[0, 2, 8, 10]]


def test_found_converts_to_supervision():
    detections = make_predictor()(make_image(5, labels=[0, 2])).to_supervision()
    assert detections.xyxy.tolist() == [[5, 22, 13, 30], [5, 2, 13, 10]]
    assert detections.confidence.tolist() == pytest.approx([0.9, 0.7])
    assert (detections.class_id.tolist(), detections["class_name"].tolist()) == ([2, 0], ["person", "car"])
    assert len(make_predictor()(make_image(5, labels=[])).to_supervision()) == 0


@pytest.mark.slow
def test_predictor_module_is_the_trained_detector_that_predicts(finished_run):
    predictor = api.load(
        finished_run.path, "precision=float32", "scoring.max_detections=5", confidence=0, classes=[0, 1]
    )
    image = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
    expected, calls = predictor(image), []
    assert sum(tensor.numel() for tensor in predictor.module.parameters()) == finished_run.read_result()["parameters"]
    predictor.module.backbone.register_forward_hook(lambda *_: calls.append(1))
    actual = predictor(image, confidence=0)
    assert calls == [1] and len(expected) and set(actual.labels) <= {0, 1}
    np.testing.assert_allclose(actual.scores, expected.scores, rtol=1e-3)
    predictor.module(torch.rand(1, 3, 64, 64)).classes.sum().backward()
    assert next(predictor.module.parameters()).grad.any()


@pytest.mark.slow
def test_count_vehicles_example_counts_each_vehicle_once(tmp_path, monkeypatch, capsys):
    """Three cars and two vans, under a camera that jerks by more than a vehicle's size."""
    rng = np.random.default_rng(0)
    ground = cv2.resize(rng.integers(40, 180, (70, 80), np.uint8), (560, 490), interpolation=cv2.INTER_NEAREST)
    # Each row is label, x, y and speed. The last car enters late, and the person is not a vehicle.
    objects = [(0, 110, 90, 4), (0, 380, 130, -5), (1, 200, 170, 0), (1, 100, 210, 6), (0, 0, 250, 5), (2, 250, 290, 1)]
    frames = []
    for frame in range(36):
        scene = np.dstack([ground] * 3)
        for index, (label, x, y, speed) in enumerate(objects):
            if not (index == 0 and 14 <= frame < 19):  # hidden by a tree
                scene[y : y + 8, x + speed * frame : x + speed * frame + 14] = 255 * np.eye(3)[label]
        if frame in (10, 11):  # a false detection
            scene[310:318, 300:314] = 255, 0, 0
        left, top = 60 + frame, 40 + 18 * (frame // 8 % 2)
        frames.append(scene[top : top + 288, left : left + 384].copy())
    write_video(tmp_path / "flight.mp4", frames)

    def load_predictor(_, confidence):
        return make_predictor()._apply_options(confidence, None)

    monkeypatch.setattr(api, "load", load_predictor)
    monkeypatch.setattr("sys.argv", ["", "RUN", str(tmp_path / "flight.mp4")])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out.splitlines() == ["car: 3", "van: 2", "total: 5"]
