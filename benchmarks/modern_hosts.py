"""Train a modern host with skyablate and with `ultralytics`, and compare the speed and each seed's mAP50.

Both train from scratch on all cores, on the same cached images, with the default recipe. skyablate's evaluator scores
the final weights of both. The first use installs the peers into a separate environment, with the same torch.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
import yaml
from measuring import compute_steady_rate, measure_training
from peer import ULTRALYTICS, build_argument_parser, run_peer, write_both_formats

from skyablate.config.composer import Composer
from skyablate.config.overrides import normalize_override
from skyablate.metrics.scoring import score
from skyablate.ops.boxes import to_xyxy
from skyablate.records import Detections, Split
from skyablate.runs.job import read_split


def read_dataset_split(name: str, data_format: str, root: object) -> Split:
    overrides = [f"data={data_format}", *([normalize_override(f"data.root={root}")] if root else [])]
    return read_split(Composer().compose_settings(overrides), name)


def write_yolo_data(options: argparse.Namespace, directory: Path) -> int:
    """Write the dataset to `directory` in YOLO format, and return the number of training images."""
    splits = [
        read_dataset_split(name, options.data if options.root else "demo", options.root) for name in ("train", "val")
    ]
    for split in splits:
        write_both_formats(directory / split.name, [(0, record) for record in split.records[: options.images]], 1)
    config = {split.name: str(directory / split.name / "images") for split in splits}
    (directory / "data.yaml").write_text(yaml.safe_dump({**config, "names": list(splits[0].classes)}))
    return len(splits[0].records[: options.images])


def score_peer_detections(split: Split, entries: list[dict]) -> float:
    """Return the mAP50 of the entries of the peer's `predictions.json`, whose categories start at 1."""
    rows_by_file: dict[str, list] = {record.image.path.name: [] for record in split.records}
    for entry in entries:
        rows_by_file[entry["file_name"]].append([*entry["bbox"], entry["score"], entry["category_id"] - 1])
    tables = (np.reshape(rows, (-1, 6)) for rows in rows_by_file.values())
    detections = [Detections(to_xyxy(table[:, :4]), table[:, 4], table[:, 5].astype(np.int64)) for table in tables]
    return score(split, detections)["coco"]["map50"]


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("--data", default="hit_uav", help="the format of the dataset in --root")
    parser.add_argument("--model", default="yolo11n")
    parser.add_argument("--images", type=int, help="the maximum number of images in each split")
    parser.add_argument("--epochs", type=int, default=30, help="at least 2")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--resolution", type=int, default=640)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("overrides", nargs="*", help="for skyablate, such as precision=float32")
    options = parser.parse_args()
    shared_settings = {key: getattr(options, key) for key in ("model", "device", "resolution", "batch_size", "epochs")}
    overrides = ["data=yolo", "data.root=data.yaml", "validations=1", *options.overrides]
    overrides += [f"{key}={value}" for key, value in shared_settings.items()]
    if options.epochs < 10:
        overrides.append("augment.final_epochs_without_mosaic=0")  # the peer keeps mosaic in such a short run

    rows = []
    with tempfile.TemporaryDirectory() as temporary_path:
        image_count = write_yolo_data(options, directory := Path(temporary_path))
        val_split = read_dataset_split("val", "yolo", directory / "data.yaml")
        print(
            f"{options.model}, {options.resolution} px, batch {options.batch_size}, {options.epochs} epochs, ", end=""
        )
        print(f"{image_count} images, against {ULTRALYTICS}")
        print(f"{'seed':>6}{'mAP50':>10}{'peer':>10}{'images/s':>10}{'peer':>10}{'ratio':>10}")
        for seed in range(options.seeds):
            run_peer(options, directory, "peer_host_training.py", *shared_settings.values(), seed)
            peer = json.loads((directory / "peer_result.json").read_text())
            run = measure_training(directory, *overrides, f"seed={seed}")
            rates = run.compute_throughput(image_count), compute_steady_rate(peer["epoch_seconds"], image_count)
            scores = run.result["map50"], score_peer_detections(val_split, peer["detections"])
            rows.append([*(100 * value for value in scores), *rates, rates[0] / rates[1]])
            print(f"{seed:6}" + "".join(f"{value:10.2f}" for value in rows[-1]), flush=True)
    for name, summarize in {"mean": statistics.mean, "SD": statistics.stdev}.items() if len(rows) > 1 else ():
        print(f"{name:>6}" + "".join(f"{summarize(column):10.2f}" for column in zip(*rows, strict=True)))
    (provenance,) = run.result["provenance"]
    print(f"{provenance['device']}; skyablate trains in {provenance['precision']}")


if __name__ == "__main__":
    main()
