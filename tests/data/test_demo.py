import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from skyablate.data.readers import demo
from skyablate.data.synthetic import scene as scene_module
from skyablate.data.synthetic.scene import generate_scene, render_scene, sample_scene_spec
from skyablate.errors import SkyablateError

SCENE_COUNTS = {"train": 4, "val": 2, "test": 2}


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SKYABLATE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def generated_indices(monkeypatch):
    """The indices of the scenes generated so far."""
    indices = []

    def record_and_generate(split, index):
        indices.append(index)
        return generate_scene(split, index)

    monkeypatch.setattr(scene_module, "generate_scene", record_and_generate)
    return indices


@pytest.fixture(scope="module")
def specs_and_scenes():
    specs = [sample_scene_spec("train", index) for index in range(24)]
    return [(spec, render_scene(spec)) for spec in specs]


def summarize_records(split):
    return [
        (record.name, record.image.digest, record.boxes.tolist(), record.labels.tolist()) for record in split.records
    ]


def run_after_read_in_subprocess(code):
    setup_code = f"import sys; from skyablate.data.readers import demo; val = demo.read('val', {SCENE_COUNTS})"
    return subprocess.check_output([sys.executable, "-c", f"{setup_code}; {code}"], text=True).strip()


def test_read_returns_the_generated_scenes():
    split = demo.read("val", SCENE_COUNTS)
    assert (split.name, split.is_visdrone, len(split.records)) == ("val", False, 2)
    assert split.classes == ("pedestrian", "car", "van", "truck", "bus")
    for index, record in enumerate(split.records):
        scene = generate_scene("val", index)
        assert (record.image.width, record.image.height) == (640, 480)
        assert (record.boxes.dtype, record.labels.dtype) == (np.float64, np.int64)
        assert record.ignored_regions.shape == (0, 4)
        np.testing.assert_array_equal(record.boxes, scene.boxes)
        np.testing.assert_array_equal(record.labels, scene.labels)
        with Image.open(record.image.path) as image:
            assert np.abs(np.asarray(image, int) - scene.image).mean() < 3


@pytest.mark.slow
def test_read_generates_identical_files_in_another_process(tmp_path, monkeypatch):
    expected_digests = [record.image.digest for record in demo.read("val", SCENE_COUNTS).records]
    monkeypatch.setenv("SKYABLATE_CACHE", str(tmp_path / "other"))
    output = run_after_read_in_subprocess("print(*(record.image.digest for record in val.records))")
    assert output.split() == expected_digests


def test_read_shorter_split_is_a_prefix_of_a_longer_one():
    longer_records = summarize_records(demo.read("val", {"val": 3}))
    assert len(longer_records) == 3
    assert summarize_records(demo.read("val", {"val": 2})) == longer_records[:2]


def test_read_splits_have_disjoint_scenes_and_sequences():
    records = [record for split in SCENE_COUNTS for record in demo.read(split, SCENE_COUNTS).records]
    assert len({record.image.digest for record in records}) == 8
    assert len({record.boxes.tobytes() for record in records}) == 8
    assert len({record.name.split("_")[0] for record in records}) == 8


@pytest.mark.slow
def test_read_of_a_cached_split_imports_neither_opencv_nor_torch():
    demo.read("val", SCENE_COUNTS)
    assert run_after_read_in_subprocess("print(sorted({'cv2', 'torch'} & set(sys.modules)))") == "[]"


def test_render_scene_boxes_are_tight_around_the_object_pixels(specs_and_scenes):
    for spec, scene in specs_and_scenes[:4]:
        shadowless_spec = replace(spec, light=replace(spec.light, shadow_opacity=0))
        image = render_scene(shadowless_spec).image.astype(int)
        difference = np.abs(image - render_scene(replace(shadowless_spec, objects=())).image).max(axis=2)
        for left, top, right, bottom in scene.boxes.astype(int):
            box_mask = difference[top:bottom, left:right] > 8
            assert all(edge.any() for edge in (box_mask[0], box_mask[-1], box_mask[:, 0], box_mask[:, -1]))
            assert box_mask.mean() > 0.4
        # Antialiasing changes one pixel beyond an object's edge.
        for left, top, right, bottom in scene.boxes.astype(int):
            difference[top - 1 : bottom + 1, left - 1 : right + 1] = 0
        assert difference.max() <= 8


def test_render_scene_labels_match_the_color_in_the_box(specs_and_scenes):
    def classify_color(red, green, blue):
        if min(red, green, blue) > 190:
            return 2
        if green > max(red, blue):
            return 3
        return 4 if red > 200 and green > 160 else None

    for _, scene in specs_and_scenes:
        for (left, top, right, bottom), label in zip(scene.boxes.astype(int), scene.labels, strict=True):
            if label >= 2:
                assert classify_color(*np.median(scene.image[top:bottom, left:right], axis=(0, 1))) == label


def test_render_scene_boxes_are_inside_the_image_and_disjoint(specs_and_scenes):
    for _, scene in specs_and_scenes:
        top_lefts, bottom_rights = scene.boxes[:, :2], scene.boxes[:, 2:]
        assert (top_lefts >= 0).all() and (bottom_rights <= (640, 480)).all()
        overlaps = np.minimum(bottom_rights[:, None], bottom_rights) > np.maximum(top_lefts[:, None], top_lefts)
        np.testing.assert_array_equal(overlaps.all(axis=2), np.eye(len(top_lefts), dtype=bool))


def test_sample_objects_avoids_buildings_and_trees(specs_and_scenes):
    for spec, _ in specs_and_scenes:
        roofs = [lot.rect.inset(-8) for lot in spec.layout.lots if lot.land_use == "building"]
        for x, y in (scene_object.center for scene_object in spec.objects):
            assert not any(left < x < right and top < y < bottom for left, top, right, bottom in roofs)
            assert all(math.dist((x, y), tree.center) > tree.radius + 10 for tree in spec.layout.trees)


def test_sample_objects_returns_20_to_50_objects_with_no_rare_class(specs_and_scenes):
    labels = [scene.labels for _, scene in specs_and_scenes]
    assert all(20 <= len(scene_labels) <= 50 for scene_labels in labels)
    class_counts = np.bincount(np.concatenate(labels), minlength=5)
    assert (class_counts / class_counts.sum()).min() >= 0.08


def test_read_generates_a_split_once_for_concurrent_callers(generated_indices):
    with ThreadPoolExecutor(3) as pool:
        for future in [pool.submit(demo.read, "train", SCENE_COUNTS) for _ in range(3)]:
            assert len(future.result().records) == 4
    assert generated_indices == [0, 1, 2, 3]


def test_read_regenerates_an_interrupted_split(cache_directory, tmp_path, monkeypatch):
    def generate_or_interrupt(split, index):
        if index == 2:
            raise KeyboardInterrupt
        return generate_scene(split, index)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(scene_module, "generate_scene", generate_or_interrupt)
        demo.read("train", SCENE_COUNTS)
    assert len(list(cache_directory.rglob("*.jpg"))) == 2
    recovered_records = summarize_records(demo.read("train", SCENE_COUNTS))
    monkeypatch.setenv("SKYABLATE_CACHE", str(tmp_path / "other"))
    assert recovered_records == summarize_records(demo.read("train", SCENE_COUNTS))


def test_read_regenerates_a_deleted_image():
    original_split = demo.read("val", SCENE_COUNTS)
    original_split.records[1].image.path.unlink()
    assert summarize_records(demo.read("val", SCENE_COUNTS)) == summarize_records(original_split)


@pytest.mark.parametrize("constant", ["RENDERER_REVISION", "OBJECT_SCALE"])
def test_read_cache_key_includes_the_renderer_constants(constant, generated_indices, monkeypatch):
    demo.read("val", SCENE_COUNTS)
    monkeypatch.setattr(demo, constant, getattr(demo, constant) + 1)
    demo.read("val", SCENE_COUNTS)
    assert generated_indices == [0, 1, 0, 1]


def test_read_suggests_the_closest_name_for_an_unkntrained_split():
    with pytest.raises(SkyablateError, match=r"no split 'vall'.*Did you mean 'val'"):
        demo.read("vall", SCENE_COUNTS)


@pytest.mark.parametrize("scene_count", [0, -1, 2.5, "8", True, None])
def test_read_rejects_an_invalid_scene_count(scene_count):
    with pytest.raises(SkyablateError, match=r"data\.scenes\.train must be a positive integer"):
        demo.read("train", {"train": scene_count})


def test_read_reports_an_unwritable_cache_directory(cache_directory):
    cache_directory.write_text("a file where the directory should be")
    with pytest.raises(SkyablateError, match="SKYABLATE_CACHE"):
        demo.read("val", SCENE_COUNTS)
