"""Run by `time_curve.py` in the peer's environment: fine-tune its YOLOv5n, and record each epoch's time and score."""

import json
import sys
import time
from itertools import accumulate
from pathlib import Path

import peer_setup
import torch
from yolov5 import train
from yolov5.utils.callbacks import Callbacks

weights, epoch_count = sys.argv[1:]
timestamps: list[float] = []
scores: list[float] = []


def record_timestamp() -> None:
    torch.set_num_threads(peer_setup.thread_count)
    timestamps.append(time.perf_counter())


callbacks, options = Callbacks(), train.parse_opt(known=True)
callbacks.register_action("on_train_epoch_start", callback=record_timestamp)
callbacks.register_action("on_train_epoch_end", callback=lambda **_: record_timestamp())
# Three losses, precision and recall come before mAP50.
callbacks.register_action("on_fit_epoch_end", callback=lambda values, *_: scores.append(float(values[5])))
vars(options).update(data="data.yaml", weights=weights, epochs=int(epoch_count), imgsz=640, batch_size=8, cache="ram")
vars(options).update(device="cpu", project="peer-runs", noplots=True)
train.main(options, callbacks)

minutes = accumulate((end - start) / 60 for start, end in zip(timestamps[::2], timestamps[1::2], strict=True))
Path("peer_curve.json").write_text(json.dumps(list(zip(minutes, scores, strict=False))))
