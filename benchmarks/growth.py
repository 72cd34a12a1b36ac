"""Measure how a short training command scales with ten times the images, and with ten times the boxes per image."""

import argparse
import tempfile
from pathlib import Path

from measuring import measure_training
from peer import build_argument_parser, get_data_name, write_data

STEPS_PER_EPOCH = 3


def measure_case(options: argparse.Namespace, model: str, resolution: int, batch_size: int, **copies: int) -> None:
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        write_data(options, directory, options.images, 2, **copies)
        overrides = [f"model={model}", f"resolution={resolution}", f"batch_size={batch_size}"]
        run = measure_training(directory, *overrides, "epochs=2", f"steps_per_epoch={STEPS_PER_EPOCH}")
        cache_gigabytes = sum(path.stat().st_size for path in directory.glob("cache/pixels/*")) / 1e9
    image_count, box_count = run.result["images"]["train"], run.result["training_labels"]["boxes"]
    print(f"{model:12}{resolution:6}{image_count:8}{box_count / image_count:8.0f}{run.seconds:12.1f}", end="")
    throughput = run.compute_throughput(STEPS_PER_EPOCH * batch_size)
    print(f"{throughput:10.2f}{run.gigabytes:11.1f}{cache_gigabytes:10.1f}", flush=True)


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--images", type=int, default=100)
    options = parser.parse_args()
    print(f"{get_data_name(options):16}px  images   boxes  command, s  images/s  memory GB  cache GB")
    for copies in (1, 10):
        measure_case(options, "yolov5n", 1504, 2, image_copies=copies)
    # One model for each of the papers' assigners.
    for model in ("yolov5n", "cspbia_yolo"):
        for copies in (1, 10):
            measure_case(options, model, 640, 8, box_copies=copies)


if __name__ == "__main__":
    main()
