"""Compare the training time per GFLOP of each paper's model with that of skyablate's YOLOv5 at the same scale."""

import tempfile
from functools import cache, partial
from pathlib import Path

from measuring import measure_training
from peer import build_argument_parser, get_data_name, write_data

from skyablate.config.composer import Composer

PAPER_MODELS = ["lsa_yolo", "msa_yolo", "high_altitude", "cspbia_yolo"]


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--images", type=int, default=24)
    parser.add_argument("--epochs", type=int, default=2, help="at least 2")
    parser.add_argument("--models", nargs="+", default=PAPER_MODELS)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary_path:
        image_count = write_data(options, Path(temporary_path), options.images, 2)["train"]
        train = cache(partial(measure_training, Path(temporary_path), f"epochs={options.epochs}", "resolution=640"))
        print(f"640 px, batch 8, {options.epochs} epochs of {image_count} images of {get_data_name(options)}")
        print(f"{'':24}{'command, s':>11}{'GB':>6}{'images/s':>10}{'GFLOPs':>8}{'ms/GFLOP':>10}")
        for model in options.models:
            scale, ms_per_gflop = Composer().compose_settings([f"model={model}"]).options["scale"], []
            for name, override in {f"YOLOv5, scale {scale}": f"scale={scale}", model: f"model={model}"}.items():
                run = train(override)
                throughput, gflops = run.compute_throughput(image_count), run.result["gflops"]
                ms_per_gflop.append(1000 / throughput / gflops)
                ratio = f"{ms_per_gflop[1] / ms_per_gflop[0]:7.2f}x" if name == model else ""
                print(f"{name:24}{run.seconds:11.1f}{run.gigabytes:6.1f}{throughput:10.2f}{gflops:8.1f}", end="")
                print(f"{ms_per_gflop[-1]:10.2f}{ratio}", flush=True)


if __name__ == "__main__":
    main()
