import pickle
import sys

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from skyablate.data import image_cache
from skyablate.data.decoding import decode_image
from skyablate.data.image_cache import ResizedImageCache
from skyablate.data.preprocessing import Preprocessor
from skyablate.data.readers import visdrone
from skyablate.errors import SkyablateError
from support import compose_settings, write_visdrone


def build_cache(root, *overrides):
    preprocessor = Preprocessor(compose_settings("budget=paper", "resolution=64", *overrides))
    return ResizedImageCache(visdrone.read("train", str(root)), preprocessor)


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("SKYABLATE_CACHE", str(tmp_path / "cache"))
    return write_visdrone(tmp_path / "set")


def test_image_cache_downscales_by_area_averaging(root):
    split = visdrone.read("train", str(root))
    expected = decode_image(split.records[2].image.path).reshape(48, 2, 64, 2, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(build_cache(root)[2], expected, atol=0.5)


def test_image_cache_is_reused_after_a_move_and_writes_nothing_to_the_dataset(root, monkeypatch):
    original_paths = sorted(root.rglob("*"))
    original_cache = build_cache(root)
    assert sorted(root.rglob("*")) == original_paths

    monkeypatch.setattr(image_cache, "decode_image", lambda path, _: pytest.fail(f"decoded {path} again"))
    moved_root = root.rename(root.with_name("moved"))
    np.testing.assert_array_equal(build_cache(moved_root)[3], original_cache[3])


def test_image_cache_is_invalidated_by_a_changed_image(root):
    original_cache = build_cache(root)
    directory = root / "VisDrone2019-DET-train" / "images"
    (directory / "train_0.png").write_bytes((directory / "train_1.png").read_bytes())
    np.testing.assert_array_equal(build_cache(root)[0], original_cache[1])


def test_image_cache_rebuilds_a_truncated_cache_file(root):
    path = build_cache(root).path
    expected_bytes = path.read_bytes()
    path.write_bytes(expected_bytes[:100])
    assert build_cache(root).path.read_bytes() == expected_bytes


def test_image_cache_pickles_without_its_pixels(root):
    images = build_cache(root)
    expected = images[0]
    pickled_cache = pickle.dumps(images)
    assert len(pickled_cache) < expected.size
    np.testing.assert_array_equal(pickle.loads(pickled_cache)[0], expected)


def test_image_cache_reports_a_truncated_image_and_leaves_no_cache_file(root, tmp_path):
    path = root / "VisDrone2019-DET-train" / "images" / "train_3.png"
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(SkyablateError, match=r"train_3\.png"):
        build_cache(root)
    assert not list((tmp_path / "cache").rglob("*.rgb"))


def test_detail_boost_is_applied_before_resizing_and_cached_separately(root):
    split = visdrone.read("train", str(root))
    unboosted_cache = build_cache(root)
    image = decode_image(split.records[0].image.path).astype(float)
    details = (
        weight * (image - gaussian_filter(image, (sigma, sigma, 0), mode="mirror"))
        for sigma, weight in ((1, 0.8), (2, 0.5), (4, 0.25))
    )
    expected = (image + sum(details)).clip(0, 255).reshape(48, 2, 64, 2, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(build_cache(root, "preprocess=detail_boost")[0], expected, atol=1)
    assert abs(unboosted_cache[0] - expected).max() > 20


def test_image_cache_is_invalidated_by_an_edit_to_the_preprocess_source(root, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    max_values = []
    for factor in ("1", "0.0"):
        (tmp_path / "user_preprocess.py").write_text(f"def build(): return lambda x: (x * {factor}).astype(x.dtype)")
        monkeypatch.delitem(sys.modules, "user_preprocess", raising=False)
        max_values.append(build_cache(root, "+preprocess._target_=user_preprocess.build")[0].max())
    assert max_values == [255, 0]
