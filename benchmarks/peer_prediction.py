"""Run by `prediction.py` in the peer's environment: upstream's `detect`, timed after model loading."""

import json
import sys
import time
from pathlib import Path

import peer_setup  # noqa: F401

# isort: split
from yolov5 import detect

load_images, timestamps = detect.LoadImages, []


def load_images_with_timestamp(*arguments, **keywords):
    timestamps.append(time.perf_counter())
    return load_images(*arguments, **keywords)


detect.LoadImages = load_images_with_timestamp
weights, source = sys.argv[1:]
project, run_name = Path("peer-runs"), Path(source).stem
detect.run(weights, source, device="cpu", save_txt=True, save_conf=True, project=project, name=run_name)
seconds = time.perf_counter() - timestamps[0]
detection_count = sum(path.read_text().count("\n") for path in (project / run_name).glob("labels/*.txt"))
Path("peer.json").write_text(json.dumps({"seconds": seconds, "detections": detection_count}))
