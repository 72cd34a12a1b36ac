"""Stubs for the manual's commands: tiny input files, and settings that reduce each run to one step."""

import json
import re
import shutil
import sys
import types
from pathlib import Path
from unittest.mock import patch

import av
import numpy as np
import torch
from torch import nn

from data.dataset_writers import SPLITS, VAL, build_coco_document, write_dataset, write_file, write_noise_image
from skyablate.config.composer import Composer
from skyablate.config.schema import Settings
from skyablate.data.readers.visdrone import CLASSES
from skyablate.data.readers.visdrone import read as read_visdrone
from skyablate.models.checkpoints.yolov5 import UPSTREAM_LAYERS
from support import build_test_detector, calibrate_batch_norms

WIDTH, DEPTH, IMAGE_SIZE = 0.125, 0.33, 96
# For each layer type, maps skyablate's submodule name patterns to upstream YOLOv5's names.
UPSTREAM_NAMES = {
    "C3": {
        r"units\.(\d+)\.block\.mix": r"m.\1.cv1",
        r"units\.(\d+)\.block\.spread": r"m.\1.cv2",
        "enter": "cv1",
        "bypass": "cv2",
        "merge": "cv3",
    },
    "SPPF": {"enter": "cv1", "merge": "cv2"},
    "Detect": {"p3": "m.0", "p4": "m.1", "p5": "m.2"},
}
_original_compose_settings = Composer.compose_settings
_settings_cache = {}


def compose_tiny_settings(composer, overrides, defaults=None):
    """Compose `overrides` with `composer`, and reduce the settings to one training step that needs no download."""
    key = (*composer._search_path, *overrides, repr(defaults), str(Path.cwd()))
    if key not in _settings_cache:
        _settings_cache[key] = _original_compose_settings(composer, overrides, defaults)
    values = _settings_cache[key].model_dump()
    values.update(resolution=IMAGE_SIZE, epochs=1, steps_per_epoch=1, minutes=None, batch_size=2, device="cpu")
    values["scale"].update(width=WIDTH, depth=DEPTH)
    values["budget"].update(narrow=1, shrink=1)
    values["wandb"].update(mode="disabled")
    if values["crops"]:
        values["crops"].update(side=IMAGE_SIZE, patch=32)
    if "pretrained" in values["backbone"]:
        values["backbone"].update(pretrained=False)
    if "scenes" in values["data"]:
        values["data"].update(scenes={"train": 8, "val": 4, "test": 3})
    return Settings.from_dict(values)


def write_input_files(directory):
    """Write the datasets, images and video that the manual's commands name."""
    splits = {**SPLITS, "test": {f"x{stem}": boxes for stem, boxes in VAL.items()}}
    write_dataset(directory / "my_set", "voc")
    write_dataset(directory / "yolo_set", "yolo")
    visdrone = write_dataset(directory / "VisDrone", "visdrone", splits)
    for split, official_name in {"train": "train", "val": "val", "test": "test-dev"}.items():
        (visdrone / split).rename(visdrone / f"VisDrone2019-DET-{official_name}")
    write_noise_image(visdrone / "VisDrone2019-DET-test-challenge" / "images" / "secret.jpg")
    for copy_name in ("datasets/visdrone", "SAMPLE", "held-out"):
        shutil.copytree(visdrone, directory / copy_name)
    for name in ("photo.jpg", "orthophoto.tif", "images/a.jpg"):
        write_noise_image(directory / name)
    with av.open(str(directory / "flight.mp4"), "w") as video:
        video_stream = video.add_stream("libx264", 10, width=96, height=64)
        for gray_level in (50, 100, 150):
            video.mux(video_stream.encode(av.VideoFrame.from_ndarray(np.full((64, 96, 3), gray_level, np.uint8))))
        video.mux(video_stream.encode(None))


def write_detections(directory):
    """Write third-party detections in VisDrone and COCO formats for `skyablate score`."""
    for stem in VAL:
        write_file(directory / "results" / f"{stem}.txt", "10,20,32,32,0.9,4,-1,-1\n")
    write_file(directory / "annotations" / "instances_val.json", json.dumps(build_coco_document(VAL)))
    write_file(
        directory / "results.json",
        json.dumps([{"image_id": 1, "category_id": 4, "bbox": [10, 20, 32, 32], "score": 1}]),
    )


def write_external_results(directory):
    """Write COCO results that find the first object of each val and test image of `write_input_files`."""
    for name in ("val", "test"):
        results = [
            {"image_id": record.name, "category_id": int(label) + 1, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
            for record in read_visdrone(name, str(directory / "VisDrone")).records
            for (x1, y1, x2, y2), label in zip(record.boxes[:1].tolist(), record.labels, strict=False)
            for score in (0.9, 0.002)
        ]
        write_file(directory / "rtdetr" / f"{name}.json", json.dumps(results))


def write_yolov5_checkpoint(path):
    """Pickle an untrained VisDrone model with non-default anchors in upstream YOLOv5's checkpoint format."""
    tensors = calibrate_batch_norms(
        build_test_detector("budget=paper", f"scale.width={WIDTH}", f"scale.depth={DEPTH}")
    ).state_dict()
    tensors["assigner.anchors"] /= 2
    upstream = types.ModuleType("models.yolo")
    for name in ("Model", "Concat", "Conv", "C3", "SPPF", "Detect"):
        setattr(upstream, name, type(name, (nn.Module,), {"__module__": upstream.__name__}))
    model = upstream.Model()
    model.names, model.model = list(CLASSES), nn.Sequential(*(upstream.Concat() for _ in range(25)))
    for layer_index, (layer_type, prefix) in UPSTREAM_LAYERS.items():
        model.model[layer_index] = getattr(upstream, layer_type)()
        for tensor_name in (name for name in tensors if name.startswith(f"{prefix}.")):
            upstream_name = tensor_name.removeprefix(f"{prefix}.").replace("norm.", "bn.")
            for pattern, replacement in UPSTREAM_NAMES.get(layer_type, {}).items():
                upstream_name = re.sub(pattern, replacement, upstream_name)
            _register_nested_buffer(model.model[layer_index], upstream_name, tensors[tensor_name])
    _register_nested_buffer(
        model.model[24], "anchors", tensors["assigner.anchors"] / torch.tensor([8, 16, 32]).view(3, 1, 1)
    )
    with patch.dict(sys.modules, {"models": types.ModuleType("models"), upstream.__name__: upstream}):
        torch.save({"model": model}, path)


def _register_nested_buffer(module, name, tensor):
    *parents, leaf = name.split(".")
    for parent in parents:
        if parent not in module._modules:
            module.add_module(parent, nn.Module())
        module = module._modules[parent]
    module.register_buffer(leaf, tensor)
