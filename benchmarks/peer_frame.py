"""Run by `frame.py` in the peer's environment: write the median latency in ms of one frame and its forward pass."""

import json
import statistics
import sys
import timeit
from pathlib import Path

import peer_setup  # noqa: F401

# isort: split
import cv2
import torch
import yolov5

weights, frame_path, repeat_count = sys.argv[1:]
model, image, letterboxed = yolov5.load(weights, device="cpu"), cv2.imread(frame_path), torch.rand(1, 3, 384, 640)
calls = {"whole call": lambda: model(image, size=640), "network alone": lambda: model.model(letterboxed)}
with torch.inference_mode():
    seconds = {name: timeit.repeat(call, number=1, repeat=int(repeat_count)) for name, call in calls.items()}
Path("peer.json").write_text(
    json.dumps({name: 1000 * statistics.median(durations) for name, durations in seconds.items()})
)
