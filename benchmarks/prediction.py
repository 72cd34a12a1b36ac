"""Compare YOLOv5s prediction speed with that of the `yolov5` package, on a 1920x1080 video and an image directory.

Both sides load one checkpoint, with their defaults, and write annotated files and detections. The weights are random,
with head biases that give about as many detections as a VisDrone image has objects. `--memory` instead reports the
peak memory for the video and for one ten times as long.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import cv2
from measuring import measure_resident_memory
from peer import SKYABLATE, YOLOV5, build_argument_parser, get_data_name, run_peer, time_command, write_data

from skyablate.data.decoding import decode_image
from skyablate.data.images import list_images
from skyablate.inference.video import open_video_writer, to_yuv_frame

WIDTH, HEIGHT, FRAME_RATE = 1920, 1080, 30
FRAMES_PER_IMAGE = 60
MODELS = {"skyablate": "model.pt", "skyablate, OpenVINO": "float.xml", "skyablate, OpenVINO INT8": "int8.xml"}


def write_video(image_paths: list[Path], frame_count: int, output_path: Path) -> None:
    """Write a video that pans across each image in turn."""
    with open_video_writer(output_path, FRAME_RATE) as writer:
        for frame_index in range(frame_count):
            image_index, step = divmod(frame_index, FRAMES_PER_IMAGE)
            if step == 0:
                size = WIDTH + 3 * FRAMES_PER_IMAGE, HEIGHT + FRAMES_PER_IMAGE
                image = cv2.resize(decode_image(image_paths[image_index % len(image_paths)]), size)
            frame = image[step : step + HEIGHT, 3 * step : 3 * step + WIDTH]
            writer.write(to_yuv_frame(frame), frame_index / FRAME_RATE, 1)


def measure_peak_megabytes(model: str, video: str, directory: Path) -> float:
    """Return the peak resident memory of `skyablate predict` and its children."""
    return 1000 * measure_resident_memory([SKYABLATE, "predict", model, video, "--out", "out"], directory)[1]


def compare_memory(image_paths: list[Path], frame_count: int, directory: Path) -> None:
    write_video(image_paths, 10 * frame_count, directory / "long.mp4")
    print(f"{'Peak memory, MB':28}{frame_count:>7} frames{10 * frame_count:>7} frames")
    for name, model in MODELS.items():
        short_peak, long_peak = (measure_peak_megabytes(model, video, directory) for video in ("video.mp4", "long.mp4"))
        print(f"  {name:26}{short_peak:14.0f}{long_peak:14.0f}", flush=True)


def compare_speed(options: argparse.Namespace, source: str, frame_count: int, directory: Path) -> None:
    print(f"{f'{source}, {frame_count} frames':28}{'frames/s':>10}{'ratio':>8}{'total, s':>10}{'ratio':>8}{'boxes':>8}")
    # The peer would interpret a relative path as the name of a hub model.
    peer_total = run_peer(options, directory, "peer_prediction.py", directory / "model.pt", source)
    peer_result = json.loads((directory / "peer.json").read_text())
    peer_fps = frame_count / peer_result["seconds"]
    print(f"  {YOLOV5:26}{peer_fps:10.1f}{'':8}{peer_total:10.1f}{'':8}{peer_result['detections']:8,}")
    for name, model in MODELS.items():
        start_time = time.perf_counter()
        command = [SKYABLATE, "predict", model, source, "--out", "out", "--json"]
        our_result = json.loads(subprocess.check_output(command, cwd=directory))
        our_total = time.perf_counter() - start_time
        print(
            f"  {name:26}{our_result['fps']:10.1f}{peer_result['seconds'] / our_result['seconds']:7.2f}x"
            f"{our_total:10.1f}{peer_total / our_total:7.2f}x{our_result['detections']:8,}  "
            f"{our_result['runtime']}, {our_result['precision']}",
            flush=True,
        )


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--frames", type=int, default=90)
    parser.add_argument("--images", type=int, default=60)
    parser.add_argument("--memory", action="store_true")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        image_count = write_data(options, directory, train_count=16, val_count=options.images)["val"]
        image_paths = list_images(directory / "val/images")
        write_video(image_paths, options.frames, directory / "video.mp4")
        run_peer(options, directory, "peer_checkpoint.py", "yolov5s", "predict", "model.pt")
        export_command = [SKYABLATE, "export", "model.pt", "--no-score", "--out"]
        time_command([*export_command, "float.xml"], directory)
        time_command([*export_command, "int8.xml", "--int8", "data=visdrone", "data.root=."], directory)

        print(f"YOLOv5s at 640 px, {get_data_name(options)}. Frames/s exclude startup and model loading.")
        if options.memory:
            compare_memory(image_paths, options.frames, directory)
        else:
            compare_speed(options, "video.mp4", options.frames, directory)
            compare_speed(options, "val/images", image_count, directory)


if __name__ == "__main__":
    main()
