"""Run by `modern_hosts.py` in the peers' environment: train one model with the peer's default recipe."""

import json
import sys
import time
from pathlib import Path

import peer_setup
import torch
from ultralytics import YOLO
from ultralytics.engine import trainer


def main() -> None:
    name, device, *numbers = sys.argv[1:]
    resolution, batch_size, epochs, seed = map(int, numbers)
    timestamps: list[float] = []

    def record_timestamp(_: object) -> None:
        torch.set_num_threads(peer_setup.thread_count)
        timestamps.append(time.perf_counter())

    trainer.check_amp = lambda _: device != "cpu"  # it would download a model
    model = YOLO(f"{name}.yaml")
    for event in ("on_train_epoch_start", "on_train_epoch_end"):
        model.add_callback(event, record_timestamp)
    options = {"data": "data.yaml", "imgsz": resolution, "batch": batch_size, "plots": False}
    options |= {"device": "cpu" if device == "cpu" else "0", "project": str(Path("peer-runs").absolute())}
    model.train(**options, epochs=epochs, seed=seed, cache="ram", pretrained=False, val=False)
    # The final weights, as skyablate scores them, and for YOLO26 the one-to-one branches.
    metrics = YOLO(model.trainer.last).val(**options, save_json=True, nms=not name.startswith("yolo26"))
    predictions_path = metrics.save_dir / "predictions.json"
    result = {
        "epoch_seconds": [end - start for start, end in zip(timestamps[::2], timestamps[1::2], strict=True)],
        "detections": json.loads(predictions_path.read_text()) if predictions_path.exists() else [],
    }
    Path("peer_result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
