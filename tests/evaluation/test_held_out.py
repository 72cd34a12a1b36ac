import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from skyablate.errors import SkyablateError
from skyablate.evaluation.evaluator import Evaluation, score_subset
from skyablate.evaluation.held_out import select_held_out_images
from skyablate.inference.loading import ModelSource
from skyablate.inference.model_card import cache_data_config, redact_settings
from skyablate.records import Detections
from skyablate.runs.job import read_split
from skyablate.runs.run_directory import RunDirectory
from support import compose_settings, write_visdrone


@pytest.fixture
def root(tmp_path):
    """VisDrone data in which the first of three images of both val and test is a copy from train."""
    root = write_visdrone(tmp_path / "data", train=4, val=3)
    shutil.copytree(root / "VisDrone2019-DET-val", root / "VisDrone2019-DET-test-dev")
    for index, split in enumerate(("val", "test-dev")):
        shutil.copy(
            root / f"VisDrone2019-DET-train/images/train_{index}.png",
            root / f"VisDrone2019-DET-{split}/images/val_0.png",
        )
    return root


def make_source(model_format, root, card_source="run"):
    """Return a model that was trained on `root`."""
    settings = compose_settings("data=visdrone", f"data.root={root}")
    run = RunDirectory(root.parent / "run")
    run.write_settings(settings)
    card = SimpleNamespace(
        source=card_source, settings=redact_settings(settings), data_key=cache_data_config(settings.data)
    )
    return ModelSource(model_format, run.path, settings, None if model_format == "run" else card)


def list_held_out_names(source, root, split_name):
    settings = source.settings.model_copy(update={"data": source.settings.data | {"root": str(root)}})
    source = ModelSource(source.format, source.path, settings, source.card)
    return [record.name for record in select_held_out_images(source, read_split(settings, split_name)).records]


@pytest.mark.parametrize("model_format", ["run", "onnx"])
@pytest.mark.parametrize("relocate", [None, shutil.copytree, shutil.move])
def test_select_held_out_images_drops_only_those_that_training_used(root, model_format, relocate):
    source = make_source(model_format, root)
    root = relocate(root, root.with_name("other")) if relocate else root
    assert list_held_out_names(source, root, "test") == ["val_1", "val_2"]
    assert list_held_out_names(source, root, "val") == ["val_0", "val_1", "val_2"]
    assert len(list_held_out_names(source, root, "train")) == 4


def test_select_held_out_images_keeps_all_for_an_exported_checkpoint(root):
    assert len(list_held_out_names(make_source("onnx", root, "yolov5n.pt"), root, "test")) == 3


def test_select_held_out_images_refuses_the_training_images_in_another_dataset(root):
    other_root = root.with_name("other")
    shutil.copytree(root / "VisDrone2019-DET-train", other_root / "VisDrone2019-DET-val")
    with pytest.raises(SkyablateError, match="3 of the 4 val images are also in train"):
        list_held_out_names(make_source("run", root), other_root, "val")


def test_score_subset_ignores_the_detections_of_other_images(root):
    source = make_source("run", root)
    split = read_split(source.settings, "test")
    # The memorized image is detected exactly. The other two have one of their two objects.
    detections = [
        Detections(record.boxes[:count], np.ones(count, np.float32), record.labels[:count])
        for record, count in zip(split.records, (2, 1, 1), strict=True)
    ]
    evaluation = Evaluation({"matched_classes": None}, detections)
    scores, kept = score_subset(evaluation, split, select_held_out_images(source, split), source.settings)
    assert (scores["map50"], scores["recall"], scores["matched_classes"], len(kept)) == (
        pytest.approx(0.5),
        0.5,
        None,
        2,
    )
