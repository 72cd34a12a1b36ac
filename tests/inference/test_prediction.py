import json
import shutil
import subprocess
import sys
import weakref
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

import skyablate as api
from skyablate.errors import SkyablateError
from skyablate.inference.sources import plan_sources, register_outputs
from skyablate.inference.video import VideoReader, to_yuv_frame
from skyablate.inference.visualizer import Visualizer, get_class_color, is_renderable, render_text
from skyablate.records import Detections
from skyablate.utils.prefetch import map_with_prefetch

ZERO_THRESHOLD_ARGUMENTS = ("--confidence", "0", "scoring.max_detections=20", "precision=float32")


def make_noise_image(height, width, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def write_video(path, frames, times=None, rotation=0, mirrored=False, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("libx264rgb", 10, {"crf": "0"})
        codec = stream.codec_context
        codec.height, codec.width = frames[0].shape[:2]
        codec.pix_fmt, codec.time_base = "rgb24", Fraction(1, 1000)
        stream.set_display_rotation(rotation, hflip=mirrored)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = times[index] if times else 100 * index, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


@pytest.fixture(scope="module")
def predictor(finished_run):
    return api.load(finished_run.path, *ZERO_THRESHOLD_ARGUMENTS[2:], confidence=0)


@pytest.fixture(scope="module")
def predict_result(skyablate, finished_run, tmp_path_factory):
    """Run `predict` once on a directory of valid, corrupt and hidden files."""
    directory = tmp_path_factory.mktemp("predict") / "无人机 (1)"
    (directory / "day 2").mkdir(parents=True)
    for name in ("a.png", "a.JPG", "day 2/a.png"):
        Image.fromarray(make_noise_image(61, 97)).save(directory / name)
    (directory / "truncated.jpg").write_bytes((directory / "a.JPG").read_bytes()[:900])
    (directory / "notes.mp4").write_text("not a video")
    (directory / "._a.png").write_text("left by macOS")
    rotated = [np.rot90(make_noise_image(61, 97, seed)).copy() for seed in range(4)]
    write_video(directory / "clip.mov", rotated, times=[0, 100, 150, 900], rotation=-90)
    write_video(directory / "clip.mkv", [make_noise_image(48, 64)] * 2)
    result = skyablate(
        "predict", finished_run.path, directory, "--out", directory / "out", "--json", *ZERO_THRESHOLD_ARGUMENTS
    )
    return result, directory, json.loads((directory / "out/detections.json").read_text())


@pytest.mark.slow
def test_predict_reports_corrupt_files_and_processes_the_others(predict_result):
    result, directory, rows = predict_result
    assert result.status == 1
    assert "truncated.jpg is " in result.err
    assert "notes.mp4 is truncated, corrupt or not a video" in result.err
    assert json.loads(result.out)["frames"] == 9
    assert {row["image"] for row in rows} == {"a.png", "a.JPG", "day 2/a.png", "clip.mov", "clip.mkv"}
    written = {path.relative_to(directory / "out").as_posix() for path in (directory / "out").rglob("[!.]*.*")}
    assert written == {"a.png", "a.JPG", "day 2/a.png", "clip.mp4", "clip-2.mp4", "detections.json"}


@pytest.mark.slow
def test_predictor_matches_the_predict_command(predict_result, predictor):
    _, directory, rows = predict_result
    rows = [row for row in rows if row["image"] == "a.png"]
    for image in (
        directory / "a.png",
        make_noise_image(61, 97),
        Image.fromarray(make_noise_image(61, 97)).convert("RGBA"),
    ):
        detections = predictor(image)
        assert len(detections) > 0
        assert list(detections.names) == [row["class"] for row in rows]
        np.testing.assert_allclose(detections.boxes, [row["box"] for row in rows], atol=0.01)
        np.testing.assert_array_equal(predictor.draw(image, detections), Image.open(directory / "out/a.png"))


@pytest.mark.slow
def test_predict_applies_video_rotation_and_keeps_timestamps(predict_result):
    _, directory, rows = predict_result
    first_frame = [row["box"] for row in rows if (row["image"], row.get("frame")) == ("clip.mov", 0)]
    assert first_frame == [row["box"] for row in rows if row["image"] == "a.png"]
    assert sorted({row["time"] for row in rows if row["image"] == "clip.mov"}) == [0, 0.1, 0.15, 0.9]
    with av.open(str(directory / "out/clip-2.mp4")) as video:
        frames = [(frame.width, frame.height, frame.rotation, frame.time) for frame in video.decode()]
    assert frames == [(98, 62, 0, time) for time in (0, 0.1, 0.15, 0.9)]
    with VideoReader(directory / "clip.mov") as video:
        np.testing.assert_array_equal(video.to_rgb(next(iter(video))[0]), make_noise_image(61, 97))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_video_reader_applies_every_display_matrix(tmp_path, quarter_turns, mirrored):
    """PyAV's matrix rotates counterclockwise, and then mirrors."""
    path = write_video(
        tmp_path / "clip.mov", [make_noise_image(16, 24)], rotation=90 * quarter_turns, mirrored=mirrored
    )
    with VideoReader(path) as video:
        upright_image = video.to_rgb(next(iter(video))[0])
    np.testing.assert_array_equal(
        upright_image, np.rot90(make_noise_image(16, 24), quarter_turns)[:, :: -1 if mirrored else 1]
    )


def test_video_reader_accepts_non_utf8_metadata(tmp_path):
    path = write_video(tmp_path / "clip.mov", [make_noise_image(16, 24)])
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    with VideoReader(path) as video:
        assert (len(list(video)), video.decode_error) == (1, "")


def test_plan_sources_warns_of_unsupported_formats_and_skips_thumbnails(tmp_path):
    for name in ("z.jpg", "a.DNG", "day/b.heic", "day/c.jpg", "notes.txt", "@eaDir/z.jpg/thumb.jpg", "@eaDir/d.avif"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    warnings = []
    sources = plan_sources([tmp_path], tmp_path / "out", True, warnings.append)
    assert [source.name for source in sources] == ["z.jpg", "day/c.jpg"]
    assert len(warnings) == 1 and "(.dng, .heic): 2, such as a.DNG" in warnings[0]


@pytest.mark.slow
def test_plan_sources_excludes_previous_outputs(predict_result):
    _, directory, _ = predict_result
    assert not [source for source in plan_sources([directory], directory / "out", True) if "out" in source.name]


@pytest.mark.parametrize("name", ["truncated.mp4", "truncated.mkv"])
def test_video_reader_reports_truncation_after_the_decodable_frames(tmp_path, name):
    options = {"movflags": "faststart"} if name.endswith("mp4") else {}
    path = write_video(tmp_path / name, [make_noise_image(48, 64, seed) for seed in range(40)], **options)
    with VideoReader(path) as video:
        assert (len(list(video)), video.decode_error) == (40, "")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with VideoReader(path) as video:
        assert 15 < len(list(video)) < 25
        assert f"{name} is truncated" in video.decode_error


def test_video_reader_rejects_a_playlist_with_a_video_suffix(tmp_path):
    write_video(tmp_path / "private.mp4", [make_noise_image(48, 64)])
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile private.mp4\n")
    with pytest.raises(SkyablateError, match="not a video"):
        VideoReader(tmp_path / "list.mp4")


def test_plan_sources_never_overwrites_a_source_or_user_file(tmp_path):
    for name in ("one/a.png", "two/a.png"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    (tmp_path / "link").symlink_to(tmp_path / "one")
    for output_name, message in (
        ("one", "overwrite the source"),
        ("link", "overwrite the source"),
        ("two", "not an output of `predict`"),
    ):
        with pytest.raises(SkyablateError, match=message):
            plan_sources([tmp_path / "one"], tmp_path / output_name, True)

    sources = plan_sources([tmp_path / "one", tmp_path / "two/a.png"], tmp_path / "out", True)
    assert [source.name for source in sources] == ["one/a.png", "two/a.png"]
    register_outputs(sources, tmp_path / "out")
    shutil.copytree(tmp_path / "one", tmp_path / "out/one")
    with pytest.raises(SkyablateError, match="overwrite the source"):
        plan_sources([tmp_path / "out/one/a.png"], tmp_path / "out/one", True)


def test_map_with_prefetch_keeps_order_and_bounds_pending_items():
    frame_count = 300
    references, max_live_count = [], 0

    def generate_frames():
        for index in range(frame_count):
            frame = np.array([index])
            references.append(weakref.ref(frame))
            yield frame

    for index, frame in enumerate(map_with_prefetch(lambda frame: frame, generate_frames(), num_workers=2)):
        assert frame[0] == index
        max_live_count = max(max_live_count, sum(reference() is not None for reference in references))
    assert index == frame_count - 1
    assert max_live_count <= 8


def test_visualizer_does_not_cover_dense_objects():
    boxes = np.array([(x, y, x + 6, y + 9) for x in range(20, 300, 12) for y in range(30, 200, 14)], float)
    boxes = np.vstack([(400, 100, 500, 180), boxes])
    pixels = np.full((300, 600, 3), 77, np.uint8)
    Visualizer(["car"]).draw_detections(
        pixels, Detections(boxes, np.linspace(0.9, 0.3, len(boxes)), np.zeros(len(boxes), int))
    )
    for left, top, right, bottom in boxes.astype(int):
        assert (pixels[top:bottom, left:right] == 77).all()
        assert (pixels[top - 1, left:right] == get_class_color(0)).all()
    assert (pixels[86:96, 400:430] == get_class_color(0)).all(axis=2).any(), "an isolated box has a caption"


def compute_luminance(pixels):
    """WCAG 2's relative luminance, with the sRGB curve approximated by a gamma of 2.2."""
    return (np.asarray(pixels) / 255) ** 2.2 @ [0.2126, 0.7152, 0.0722]


@pytest.mark.parametrize("ground", [(255, 255, 255), (240, 225, 170), (128, 128, 128), (0, 0, 0)])
@pytest.mark.parametrize("box", [(40, 50, 70, 80), (50, 60, 51, 61), (0, 0, 100, 100)], ids=["plain", "tiny", "full"])
def test_visualizer_outlines_contrast_with_any_ground(ground, box):
    for label in range(14):
        pixels = np.full((100, 100, 3), ground, np.uint8)
        Visualizer(["a"] * 14).draw_detections(pixels, Detections(np.array([box]), np.ones(1), np.array([label])))
        ratios = (compute_luminance(pixels[60]) + 0.05) / (compute_luminance(ground) + 0.05)
        (columns,) = np.nonzero(np.maximum(ratios, 1 / ratios) >= 3)  # WCAG's minimum for graphics
        assert columns.min() <= box[0] + 1 and columns.max() >= box[2] - 2 and np.ptp(columns) >= 5


@pytest.mark.parametrize("left", [40, 41])
def test_visualizer_outlines_survive_chroma_subsampling(left):
    pixels = np.full((96, 96, 3), 128, np.uint8)
    detections = Detections(np.array([[left, 40, left + 9, 60]]), np.ones(1), np.zeros(1, int))
    Visualizer(["car"]).draw_detections(pixels, detections, for_video=True)
    row = to_yuv_frame(pixels).to_ndarray(format="rgb24")[50].astype(int)
    yellowness = row[:, 0] - row[:, 2]
    assert min(yellowness[left - 2 : left].max(), yellowness[left + 9 : left + 11].max()) > 150


def test_visualizer_selects_a_font_by_glyph_coverage():
    assert Visualizer(["car", "велосипед", "\U0010fffd"]).unsupported_names == ["\U0010fffd"]
    for first, second in (("бд", "жя"), ("行人", "汽车")):
        if is_renderable(first + second):  # missing glyphs would all render as the same box
            assert not np.array_equal(render_text(first, (9, 9, 9), 16), render_text(second, (9, 9, 9), 16))


@pytest.mark.parametrize("image", [np.zeros((9, 9, 3)), np.zeros((3, 9, 9), np.uint8), [], "missing.jpg"])
@pytest.mark.slow
def test_predictor_rejects_invalid_images(predictor, image):
    with pytest.raises(SkyablateError):
        predictor(image)


@pytest.mark.slow
def test_torch_backend_in_bf16_is_close_to_float32(finished_run, predictor):
    backend = api.load(finished_run.path, "precision=bf16").backend
    inputs = backend.prepare_input([make_noise_image(64, 96)])
    (boxes, scores), (expected_boxes, expected_scores) = backend.forward(inputs), predictor.backend.forward(inputs)
    assert 0 < np.abs(scores - expected_scores).max() < 0.01
    np.testing.assert_allclose(boxes, expected_boxes, atol=1, rtol=0.02)


@pytest.mark.slow
def test_package_import_loads_no_heavy_library():
    code = "import sys, skyablate; sys.exit(bool({'numpy', 'torch', 'hydra'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
