"""Shared benchmark code: the peers (upstream YOLOv5 and Ultralytics) in a separate environment, and data for both."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from importlib.metadata import version
from itertools import count, islice, product
from pathlib import Path

import numpy as np
import yaml

from skyablate.data.labels import repair_boxes
from skyablate.data.readers import demo, visdrone
from skyablate.records import Record

YOLOV5 = "yolov5==7.0.14"
ULTRALYTICS = "ultralytics==8.4.190"
SAHI = "sahi==0.17.0"
BENCHMARKS_DIRECTORY = Path(__file__).absolute().parent
SKYABLATE = Path(sys.executable).with_name("skyablate")
VISDRONE_BOXES_PER_IMAGE = 53
DISTINCT_SCENE_COUNT = 32


def build_argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--root", help="VisDrone's root directory (default: the demo scenes)")
    parser.add_argument("--peer-environment", type=Path, default=BENCHMARKS_DIRECTORY.parent / ".venv-peer")
    return parser


def get_data_name(options: argparse.Namespace) -> str:
    return "VisDrone" if options.root else "demo scenes"


def build_peer_command(options: argparse.Namespace, script: str, *arguments: object) -> list:
    """Return the command that runs `script`, which must import `peer_setup` first, in the peers' environment."""
    python = install_peers(options.peer_environment.absolute())
    return build_offline_command(python, BENCHMARKS_DIRECTORY / script, *arguments)


def build_offline_command(*command: object) -> list[str]:
    """Wrap `command` in an empty network namespace, because the peers open network connections at startup."""
    # Root needs no user namespace, which some kernels disable.
    return ["unshare", "-n" if os.geteuid() == 0 else "-rn", *map(str, command)]


def install_peers(environment: Path) -> Path:
    """Create or complete the virtual environment unless it has the peers, and return its interpreter."""
    if not (environment / ".installed").exists() or not any(environment.glob("lib/*/site-packages/sahi")):
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        torch_requirements = [f"{name}=={version(name)}" for name in ("torch", "torchvision")]
        # The peer uses pkg_resources and numpy.trapz, which later releases dropped.
        packages = [YOLOV5, ULTRALYTICS, SAHI, "setuptools<80", "numpy<2.4", *torch_requirements]
        subprocess.run([environment / "bin/pip", "install", "-q", *packages], check=True)
        (environment / ".installed").touch()
    return environment / "bin/python"


def write_data(
    options: argparse.Namespace,
    directory: Path,
    train_count: int,
    val_count: int,
    image_copies: int = 1,
    box_copies: int = 1,
) -> dict[str, int]:
    """Write a dataset in VisDrone and YOLO format to `directory`. Return each split's image count before copying.

    `image_copies` and `box_copies` multiply the training images and boxes. Box copies are shifted by a few pixels.
    """
    max_counts = {"train": train_count, "val": val_count}
    splits = [visdrone.read(name, options.root) if options.root else demo.read(name, max_counts) for name in max_counts]
    for split, copies in zip(splits, [(image_copies, box_copies), (1, 1)], strict=True):
        records = product(range(copies[0]), split.records[: max_counts[split.name]])
        write_both_formats(directory / split.name, records, copies[1])
    write_data_yaml(directory)
    return {split.name: min(max_counts[split.name], len(split.records)) for split in splits}


def write_repeated_data(root: str | None, directory: Path, **image_counts: int) -> float:
    """Like `write_data`, but repeat images up to the `train` and `val` counts. Return the boxes per training image.

    Without `root`, the images are a few demo scenes, whose boxes are copied to about VisDrone's density.
    """
    box_counts = {}
    for name, image_count in image_counts.items():
        split = visdrone.read(name, root) if root else demo.read(name, {name: DISTINCT_SCENE_COUNT})
        density = np.mean([len(record.boxes) for record in split.records])
        box_copies = 1 if root else max(VISDRONE_BOXES_PER_IMAGE / density, 1)
        records = islice(((copy_index, record) for copy_index in count() for record in split.records), image_count)
        box_counts[name] = write_both_formats(directory / name, records, box_copies)
    write_data_yaml(directory)
    return box_counts["train"] / image_counts["train"]


def write_data_yaml(directory: Path) -> None:
    config = {name: str(directory / name / "images") for name in ("train", "val")}
    config |= {"names": list(visdrone.CLASSES), "nc": len(visdrone.CLASSES)}
    (directory / "data.yaml").write_text(yaml.safe_dump(config))


def write_both_formats(directory: Path, records: Iterable[tuple[int, Record]], box_copies: float) -> int:
    """Write each (copy index, record) in VisDrone and YOLO format. Return the number of boxes written."""
    for subdirectory in ("images", "annotations", "labels"):
        (directory / subdirectory).mkdir(parents=True)
    box_count = 0
    for copy_index, record in records:
        name = f"{record.name}_{copy_index}"
        (directory / "images" / f"{name}{record.image.path.suffix}").symlink_to(record.image.path.absolute())
        boxes, labels, _ = repair_boxes(record)
        shifts, indices = np.divmod(np.arange(round(box_copies * len(boxes))), max(len(boxes), 1))
        boxes, labels = boxes[indices] + 2 * shifts[:, None], labels[indices]
        # The peers drop a whole image if a shifted box leaves it.
        boxes = np.minimum(boxes, record.image.size * 2)
        has_area = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        boxes, labels = boxes[has_area], labels[has_area]
        box_count += len(boxes)
        sizes = boxes[:, 2:] - boxes[:, :2]
        ones = np.ones(len(boxes))
        rows = np.column_stack([boxes[:, :2], sizes, ones, labels + 1, 0 * ones, 0 * ones])
        np.savetxt(directory / "annotations" / f"{name}.txt", rows, "%g", ",")
        normalized_boxes = np.column_stack([boxes[:, :2] + sizes / 2, sizes]) / (record.image.size * 2)
        np.savetxt(directory / "labels" / f"{name}.txt", np.column_stack([labels, normalized_boxes]), "%g")
    return box_count


def time_command(command: list, directory: Path, **environment: str) -> float:
    """Run `command` in `directory` and return the elapsed seconds. If it fails, exit with its output."""
    start_time = time.perf_counter()
    process = subprocess.run(command, cwd=directory, env={**os.environ, **environment}, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stdout[-3000:] + process.stderr[-3000:])
    return time.perf_counter() - start_time


def run_peer(options: argparse.Namespace, directory: Path, *arguments: object, **environment: str) -> float:
    """Run `arguments`, a script name and its arguments, in the peers' environment. Return the elapsed seconds."""
    return time_command(build_peer_command(options, *arguments), directory, **environment)
