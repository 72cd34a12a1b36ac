import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image

from skyablate.data import images
from skyablate.data.decoding import decode_image
from skyablate.data.images import describe_images, list_images
from skyablate.errors import SkyablateError


def save_marked_image(path, orientation=1):
    """Save a black 40x20 image with a red top left corner."""
    pixels = np.zeros((20, 40, 3), np.uint8)
    pixels[:8, :8, 0] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(path, exif=exif)
    return path


def test_list_images_ignores_case_and_skips_other_files(tmp_path):
    for name in ("b.JPG", "a.png", "c.Jpeg", "._a.png", ".DS_Store", "Thumbs.db", "notes.txt"):
        (tmp_path / name).touch()
    (tmp_path / "directory.jpg").mkdir()
    assert [path.name for path in list_images(tmp_path)] == ["a.png", "b.JPG", "c.Jpeg"]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize(
    ("orientation", "size", "corner"),
    [(1, (40, 20), (2, 2)), (3, (40, 20), (-3, -3)), (6, (20, 40), (2, -3)), (8, (20, 40), (-3, 2))],
)
def test_image_size_and_pixels_follow_exif_orientation(tmp_path, suffix, orientation, size, corner):
    path = save_marked_image(tmp_path / f"无人机 (1).{suffix}", orientation)
    (image,), pixels = describe_images([path]), decode_image(path)
    assert (image.width, image.height) == size
    assert pixels.shape == (size[1], size[0], 3)
    assert pixels[corner].tolist() == pytest.approx([255, 0, 0], abs=40)


@pytest.mark.parametrize("mode", ["L", "RGBA", "P", "I;16"])
def test_decode_image_returns_rgb_uint8_for_every_color_mode(tmp_path, mode):
    Image.new(mode, (6, 4)).save(tmp_path / "a.png")
    pixels = decode_image(tmp_path / "a.png")
    assert (pixels.shape, pixels.dtype) == ((4, 6, 3), np.uint8)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5, 0.9])
def test_decode_image_names_truncated_file_and_does_not_modify_it(tmp_path, suffix, kept_fraction):
    path = tmp_path / f"partial.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(path)
    content = path.read_bytes()[: int(kept_fraction * path.stat().st_size)]
    path.write_bytes(content)
    with pytest.raises(SkyablateError, match=f"partial.{suffix} is truncated"):
        decode_image(path)
    assert path.read_bytes() == content


def test_describe_images_names_non_image_and_broken_symlink(tmp_path):
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")
    (tmp_path / "link.jpg").symlink_to(tmp_path / "gone.jpg")
    for name in ("page.jpg", "link.jpg"):
        with pytest.raises(SkyablateError, match=name):
            describe_images([tmp_path / name])


def test_describe_images_hashes_content_and_keeps_order(tmp_path):
    (tmp_path / "other").mkdir()
    paths = [
        save_marked_image(tmp_path / "b.png"),
        save_marked_image(tmp_path / "other/b.png", 3),
        save_marked_image(tmp_path / "a.png"),
    ]
    first, different, copy = described = describe_images(paths)
    assert [image.path for image in described] == paths
    assert first.digest == copy.digest != different.digest


def test_describe_images_uses_cache_and_writes_nothing_next_to_images(tmp_path, monkeypatch):
    path = save_marked_image(tmp_path / "a.jpg")
    first = describe_images([path])
    monkeypatch.setattr(images, "read_image_bytes", lambda path: pytest.fail("read again"))
    assert describe_images([path]) == first
    assert list(tmp_path.iterdir()) == [path]


def test_describe_images_detects_edit_with_same_size_and_modification_time(tmp_path):
    path = save_marked_image(tmp_path / "a.jpg", orientation=1)
    before, (old,) = path.stat(), describe_images([path])
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # file timestamps have a coarse resolution
        save_marked_image(path, orientation=6)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    (new,) = describe_images([path])
    assert path.stat().st_size == before.st_size
    assert (new.width, new.digest == old.digest) == (20, False)


def test_describe_images_tolerates_corrupt_or_unwritable_cache(tmp_path, monkeypatch):
    path = save_marked_image(tmp_path / "a.jpg")
    monkeypatch.setenv("SKYABLATE_CACHE", str(tmp_path / "cache"))
    expected = describe_images([path])
    (cache_path,) = (tmp_path / "cache").rglob("*.json")
    cache_path.write_text('{"a.jpg": [')
    assert describe_images([path]) == expected
    monkeypatch.setenv("SKYABLATE_CACHE", str(path))  # a file, so no directory can be created in it
    assert describe_images([path]) == expected


@pytest.mark.slow
def test_readers_and_scoring_import_no_torch_or_opencv_and_leave_pillow_limit_unchanged():
    code = (
        "import sys, PIL.Image; limit = PIL.Image.MAX_IMAGE_PIXELS;"
        "import skyablate.data.readers.visdrone, skyablate.metrics.scoring;"
        "assert PIL.Image.MAX_IMAGE_PIXELS == limit;"
        "print([name for name in ('torch', 'cv2') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
