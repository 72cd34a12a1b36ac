"""Compare the speed of tiled prediction with SAHI's, with the same YOLOv5 weights and the same tiles.

Each image is a mosaic of scenes, in a size at which both sides place their 640 px tiles alike. Both also run on the
whole image, merge the detections and write them as JSON. Neither draws. SAHI uses its default settings.
"""

import argparse
import json
import subprocess
import tempfile
import time
from itertools import cycle
from pathlib import Path

import cv2
import numpy as np
from peer import SAHI, SKYABLATE, build_argument_parser, get_data_name, run_peer, time_command, write_data

from skyablate.data.decoding import decode_image
from skyablate.data.images import list_images
from skyablate.inference.tiling import Tiling

TILE_SIZE, TILE_STEP = 640, 512
COLUMN_COUNT, ROW_COUNT = 10, 7  # 5248x3712 px, about the size of a 20-megapixel drone photograph
SCENE_SIZE = 1312, 742
VARIANTS = {
    "skyablate": ["model.pt"],
    "skyablate, float32": ["model.pt", "precision=float32"],
    "skyablate, OpenVINO": ["float.xml"],
}


def prepare_inputs(options: argparse.Namespace, directory: Path) -> list[np.ndarray]:
    """Write `model.pt` to `directory`, and return the RGB scenes of a mosaic."""
    write_data(options, directory, train_count=1, val_count=13)
    if options.weights:
        (directory / "model.pt").symlink_to(options.weights.absolute())
    else:
        run_peer(options, directory, "peer_checkpoint.py", "yolov5n", "predict", "model.pt")
    return [cv2.resize(decode_image(path), SCENE_SIZE) for path in list_images(directory / "val/images")]


def build_tiling_parser(description: str) -> argparse.ArgumentParser:
    parser = build_argument_parser(description)
    parser.add_argument("--weights", type=Path, help="a YOLOv5 .pt file (default: YOLOv5n with random weights)")
    return parser


def write_mosaics(scenes: list[np.ndarray], size: tuple[int, int], image_count: int, directory: Path) -> None:
    directory.mkdir()
    remaining_scenes, (column_count, row_count) = cycle(scenes), -(np.negative(size) // SCENE_SIZE)
    for index in range(image_count):
        rows = [np.hstack([next(remaining_scenes) for _ in range(column_count)]) for _ in range(row_count)]
        cv2.imwrite(str(directory / f"{index}.jpg"), np.vstack(rows)[: size[1], : size[0], ::-1])


def main() -> None:
    parser = build_tiling_parser(__doc__)
    parser.add_argument("--images", type=int, default=5)
    options = parser.parse_args()
    width, height = (TILE_SIZE + TILE_STEP * (count - 1) for count in (COLUMN_COUNT, ROW_COUNT))
    input_count = options.images * (len(Tiling(TILE_SIZE).compute_windows(width, height)) + 1)

    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        write_mosaics(prepare_inputs(options, directory), (width, height), options.images, directory / "mosaics")
        time_command([SKYABLATE, "export", "model.pt", "--no-score", "--out", "float.xml"], directory)
        # The peer would interpret a relative path as the name of a hub model.
        peer_total = run_peer(options, directory, "peer_tiling.py", directory / "model.pt", "mosaics", TILE_SIZE)
        peer = json.loads((directory / "peer.json").read_text())
        if peer["inputs"] != input_count:
            raise SystemExit(f"SAHI ran on {peer['inputs']} inputs, and skyablate runs on {input_count}.")

        print(f"{options.images} images of {width}x{height} px, {get_data_name(options)}: {input_count} inputs.")
        print("Inputs/s exclude startup and model loading.")
        print(f"{'':24}{'inputs/s':>10}{'ratio':>8}{'total, s':>10}{'ratio':>8}{'boxes':>8}")
        print(f"{SAHI:24}{input_count / peer['seconds']:10.1f}{'':8}{peer_total:10.1f}{'':8}{peer['detections']:8,}")
        for name, arguments in VARIANTS.items():
            command = [SKYABLATE, "predict", *arguments, "mosaics", "--tile", str(TILE_SIZE), "--no-draw"]
            start_time = time.perf_counter()
            result = json.loads(subprocess.check_output([*command, "--out", "out", "--json"], cwd=directory))
            total = time.perf_counter() - start_time
            print(
                f"{name:24}{input_count / result['seconds']:10.1f}{peer['seconds'] / result['seconds']:7.2f}x"
                f"{total:10.1f}{peer_total / total:7.2f}x{result['detections']:8,}  "
                f"{result['runtime']}, {result['precision']}",
                flush=True,
            )


if __name__ == "__main__":
    main()
