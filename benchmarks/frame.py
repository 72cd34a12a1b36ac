"""Compare the latency of a run's exports, with NMS, on a 1360x765 frame with the `yolov5` package's YOLOv5s at 640."""

import json
import statistics
import tempfile
import timeit
from functools import partial
from pathlib import Path

import cv2
from peer import SKYABLATE, YOLOV5, build_argument_parser, run_peer, time_command, write_data

import skyablate
from skyablate.config.schema import TYPICAL_IMAGE_SIZE
from skyablate.data.decoding import decode_image
from skyablate.data.images import list_images

EXPORTS = {"ONNX": ["float.onnx"], "OpenVINO": ["float.xml"], "OpenVINO, INT8": ["int8.xml", "--int8"]}
REPEAT_COUNT = 60


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("run", type=Path, help="the directory of a finished run")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        write_data(options, directory, train_count=1, val_count=12)
        image = cv2.resize(decode_image(list_images(directory / "val/images")[0]), TYPICAL_IMAGE_SIZE)
        cv2.imwrite(str(directory / "frame.png"), image)
        for arguments in EXPORTS.values():
            time_command([SKYABLATE, "export", options.run.absolute(), "--no-score", "--out", *arguments], directory)
        run_peer(options, directory, "peer_checkpoint.py", "yolov5s", "predict", "model.pt")
        run_peer(options, directory, "peer_frame.py", directory / "model.pt", "frame.png", REPEAT_COUNT)

        peer_latencies = json.loads((directory / "peer.json").read_text())
        print(f"{'':32}{'median, ms':>11}  ratio to the peer's network alone")
        for name, milliseconds in peer_latencies.items():
            print(f"{f'{YOLOV5}, {name}':32}{milliseconds:11.1f}")
        for name, (file_name, *_) in EXPORTS.items():
            predict_frame = partial(skyablate.load(directory / file_name), image)
            milliseconds = 1000 * statistics.median(timeit.repeat(predict_frame, number=1, repeat=REPEAT_COUNT))
            speedup = peer_latencies["network alone"] / milliseconds
            print(f"{f'skyablate, {name}':32}{milliseconds:11.1f}{speedup:6.2f}x")


if __name__ == "__main__":
    main()
