"""Run in the peer's environment: save an untrained upstream model with a realistic NMS and drawing workload.

For `predict`, one anchor of the coarsest level passes in every cell, and NMS leaves about 45 of those 240. For `score`,
the head keeps its initial biases, as it does early in training, and thousands of candidates pass the threshold.
"""

import sys
from pathlib import Path

import peer_setup  # noqa: F401

# isort: split
import cv2
import torch
import yaml
import yolov5
from yolov5.models.yolo import DetectionModel

model_name, purpose, output_path = sys.argv[1:]
class_names = yaml.safe_load(Path("data.yaml").read_text())["names"]
torch.manual_seed(0)
model = DetectionModel(str(Path(yolov5.__file__).parent / "models" / f"{model_name}.yaml"), nc=len(class_names))
model.names, model.nc = dict(enumerate(class_names)), len(class_names)
image_paths = sorted(Path("val/images").iterdir())[::12]
images = torch.stack([torch.from_numpy(cv2.resize(cv2.imread(str(path)), (640, 384))) for path in image_paths])

with torch.no_grad():
    # Without statistics of real images, every prior would give the same output.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    model.train()(images.flip(3).permute(0, 3, 1, 2) / 255)
    if purpose == "predict":
        for conv in model.model[-1].m:
            conv.weight *= 0.05
        anchor_bias = model.model[-1].m[-1].bias.view(3, -1)[1]
        anchor_bias[4], anchor_bias[5] = 1, 5  # objectness, and the first class
torch.save({"model": model.eval().half()}, output_path)
