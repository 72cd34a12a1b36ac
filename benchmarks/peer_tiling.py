"""Run by `tiling.py` in the peer's environment: SAHI's sliced prediction with its defaults, timed after loading."""

import json
import sys
import time
from pathlib import Path

import peer_setup  # noqa: F401

# isort: split
from sahi import AutoDetectionModel
from sahi.predict import get_sliced_prediction

weights, source, tile_size = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
model = AutoDetectionModel.from_pretrained(
    "yolov5", model_path=weights, confidence_threshold=0.25, image_size=tile_size, device="cpu"
)
perform_inference, input_shapes = model.perform_inference, []


def perform_counted_inference(image, *arguments, **keywords):
    input_shapes.append(image.shape)
    return perform_inference(image, *arguments, **keywords)


model.perform_inference = perform_counted_inference
start_time, detections = time.perf_counter(), []
for path in sorted(source.iterdir()):
    detections += get_sliced_prediction(str(path), model, tile_size, tile_size, verbose=0).to_coco_predictions()
Path("peer-detections.json").write_text(json.dumps(detections, default=float))
result = {"seconds": time.perf_counter() - start_time, "detections": len(detections), "inputs": len(input_shapes)}
Path("peer.json").write_text(json.dumps(result))
