"""Compare the training speed of YOLOv5s with that of the `yolov5` package, on the same images.

Both train from scratch with mosaic, from cached images, with their defaults otherwise. On a GPU, `ultralytics` trains
its YOLOv5s too. The first use installs the peers into a separate environment, with the same torch.
"""

import json
import tempfile
from pathlib import Path

from measuring import TrainingMeasurement, measure_command, measure_training
from peer import ULTRALYTICS, YOLOV5, build_argument_parser, build_peer_command, get_data_name, write_data


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--images", type=int, default=192, help="the maximum number of training images")
    parser.add_argument("--epochs", type=int, default=2, help="at least 2")
    parser.add_argument("--resolution", type=int, default=640)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--peers", nargs="+", choices=[YOLOV5, ULTRALYTICS], help="default: both on a GPU")
    parser.add_argument("overrides", nargs="*", help="for skyablate, such as precision=float32")
    options = parser.parse_args()
    shared_settings = {key: getattr(options, key) for key in ("resolution", "batch_size", "epochs", "device")}

    with tempfile.TemporaryDirectory() as temporary_path:
        directory, peer_runs = Path(temporary_path), {}
        # VisDrone's ratio of val to training images.
        image_count = write_data(options, directory, options.images, max(options.images // 12, 1))["train"]
        for peer in options.peers or ([YOLOV5] if options.device == "cpu" else [YOLOV5, ULTRALYTICS]):
            command = build_peer_command(options, "peer_training.py", peer, *shared_settings.values())
            seconds, gigabytes = measure_command(command, directory)
            epoch_seconds = json.loads((directory / "peer_seconds.json").read_text())
            peer_runs[peer] = TrainingMeasurement(seconds, gigabytes, epoch_seconds)
        shared_overrides = [f"{key}={value}" for key, value in shared_settings.items()]
        our_run = measure_training(directory, *shared_overrides, *options.overrides)

    (provenance,) = our_run.result["provenance"]
    print(f"YOLOv5s, {options.resolution} px, batch {options.batch_size}, {options.epochs} epochs, ", end="")
    print(f"{image_count} images of {get_data_name(options)}")
    print(f"{provenance['device']}; skyablate trains in {provenance['precision']}")
    print(f"{'':22}{'command, s':>12}{'images/s':>10}{'host GB':>9}")
    for name, measurement in {**peer_runs, "skyablate": our_run}.items():
        throughput = measurement.compute_throughput(image_count)
        print(f"{name:22}{measurement.seconds:12.1f}{throughput:10.2f}{measurement.gigabytes:9.1f}")
    time_ratio = min(peer.seconds for peer in peer_runs.values()) / our_run.seconds
    peer_throughput = max(peer.compute_throughput(image_count) for peer in peer_runs.values())
    throughput_ratio = our_run.compute_throughput(image_count) / peer_throughput
    print(f"{'ratio':22}{time_ratio:11.2f}x{throughput_ratio:9.2f}x")
    print(f"skyablate waited for data {our_run.result['data_wait_share']:.1%} of the time.")


if __name__ == "__main__":
    main()
