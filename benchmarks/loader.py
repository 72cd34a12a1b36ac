"""Compare the mosaic loader's throughput on one core with that of the `yolov5` package with its RAM cache."""

import os
import sys
import tempfile
import time
from pathlib import Path

import cv2
import torch
from peer import YOLOV5, build_argument_parser, get_data_name, run_peer, write_data

from skyablate.builders import build_dataset
from skyablate.config.composer import Composer
from skyablate.data.loader import EpochSeededSampler, SharedBufferLoader
from skyablate.data.readers import visdrone
from skyablate.utils.processes import ALLOCATOR_TUNABLES

PASS_COUNT = 3


def time_fastest_pass(directory: Path, resolution: int) -> float:
    settings = Composer().compose_settings(["budget=paper", f"resolution={resolution}"])
    dataset = build_dataset(settings, visdrone.read("train", str(directory)), 32)
    sampler = EpochSeededSampler(len(dataset), len(dataset), dataset.seed, rank=0, world_size=1)
    seconds = []
    loader = SharedBufferLoader(dataset, sampler, batch_size=8, num_workers=0, get_epoch=lambda: len(seconds))
    for _ in range(PASS_COUNT):
        start_time = time.perf_counter()
        for _batch in loader:
            pass
        seconds.append(time.perf_counter() - start_time)
    return min(seconds)


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--images", type=int, default=128)
    options = parser.parse_args()
    # Use a job's allocator settings, which glibc reads at process start. The peer runs without them.
    if os.environ.pop("GLIBC_TUNABLES", None) != ALLOCATOR_TUNABLES:
        os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, "GLIBC_TUNABLES": ALLOCATOR_TUNABLES})
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    cv2.setNumThreads(0)

    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        image_count = write_data(options, directory, options.images, 1)["train"]
        os.environ["SKYABLATE_CACHE"] = str(directory / "cache")
        print(f"Images per second, best of {PASS_COUNT} passes over {image_count} images of {get_data_name(options)}")
        print(f"{'':8}{YOLOV5:>16}{'skyablate':>12}{'ratio':>8}")
        for resolution in (640, 1504):
            run_peer(options, directory, "peer_loader.py", resolution, PASS_COUNT, OMP_NUM_THREADS="1")
            peer_rate = image_count / float((directory / "peer_seconds.txt").read_text())
            our_rate = image_count / time_fastest_pass(directory, resolution)
            print(f"{resolution:5} px{peer_rate:16.0f}{our_rate:12.0f}{our_rate / peer_rate:7.2f}x")


if __name__ == "__main__":
    main()
