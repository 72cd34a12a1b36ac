import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from scoring_cases import make_record, make_split
from skyablate.config.composer import Composer
from skyablate.data.images import describe_images
from skyablate.errors import SkyablateError
from skyablate.studies.named_images import find_image_index
from skyablate.studies.planner import Planner
from support import write_visdrone
from synthetic_store import make_study, write_store


@pytest.fixture
def split(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [tmp_path / name for name in ("val/x/a.png", "val/y/a.png", "val/x/road 1.png", "train/road 1.png")]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), index).save(path)
    shutil.copy(paths[1], "copy.png")
    images = zip(describe_images(paths[:3]), ("x/a", "y/a", None), strict=True)
    return make_split(*(replace(make_record(), image=image, long_name=name) for image, name in images))


def test_find_image_index_accepts_names_paths_and_copies(split):
    names = ["road 1", "road 1.png", "x\\road 1.png", "./val/x/road 1.png", "y/a", "y/a.png", "copy.png"]
    assert [find_image_index(split, name) for name in names] == [2, 2, 2, 2, 1, 1, 1]
    assert find_image_index(split, str(Path("val/x/a.png").absolute())) == 0


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("train/road 1.png", "not an image of the scored split, val"),
        ("road 2", "Did you mean 'road 1'"),
        ("a.png", "names 2 images"),
        ("", "Its first image is 'x/a'"),
        ("~nobody_" + "x" * 300, "not an image"),
    ],
)
def test_find_image_index_rejects_absent_and_ambiguous_names(split, name, message):
    with pytest.raises(SkyablateError, match=message):
        find_image_index(split, name)


def test_study_images_are_checked_before_training(tmp_path):
    overrides = ["data=visdrone", f"data.root={write_visdrone(tmp_path / 'data')}", f"store={tmp_path}", "seeds=1"]
    planner = Planner(Composer())
    assert planner.plan_study(make_study(["a"], images=["val_0.png"]), overrides).study.images == ["val_0.png"]
    with pytest.raises(SkyablateError, match="images: 'train_0' is not an image of the scored split"):
        planner.plan_study(make_study(["a"], images=["train_0"]), overrides)
    with pytest.raises(SkyablateError, match="in quotes"):
        make_study(["a"], images=[0o10])


@pytest.mark.slow
def test_report_draws_a_named_image_and_rejects_one_of_another_split(skyablate, tmp_path):
    overrides = ["data=visdrone", f"data.root={write_visdrone(tmp_path / 'data')}", "wandb.mode=disabled", "epochs=1"]
    manifest = write_store(tmp_path, make_study(["a"], images=["test_0"]), 1, overrides=overrides)
    result = skyablate("report", "--store", tmp_path, "--image", "train_0")
    assert (result.status, "--image: 'train_0' is not an image of the scored split, val" in result.err) == (2, True)
    assert not (tmp_path / "reports").exists()

    result = skyablate("report", "--store", tmp_path, "--image", "val_0.png")
    assert (result.status, "Not drawn: 'test_0' is not an image" in result.out) == (0, True)
    directory = tmp_path / "reports" / manifest.key
    assert {path.suffix for path in directory.glob("pictures/detections_val_0.*")} == {".jpg", ".png", ".pdf"}
    assert "pictures/detections_val_0.jpg" in (directory / "report.md").read_text("utf-8")

    built_at = (directory / "report.md").stat().st_mtime_ns
    assert skyablate("report", "--store", tmp_path).status == 0
    assert (directory / "pictures/detections_val_0.pdf").is_file()
    assert (directory / "report.md").stat().st_mtime_ns == built_at
