"""Run by `validation.py` in the peer's environment: upstream's `val` without plots, timed after its imports."""

import json
import sys
import time
from pathlib import Path

import peer_setup  # noqa: F401

# isort: split
from yolov5 import val

start_time = time.perf_counter()
scores, *_, (_, _, nms_ms) = val.run(
    "data.yaml", sys.argv[1], batch_size=32, imgsz=640, device="cpu", half=False, plots=False, project="peer-runs"
)
Path("peer.json").write_text(
    json.dumps({"seconds": time.perf_counter() - start_time, "map50": scores[2], "nms_ms": nms_ms})
)
