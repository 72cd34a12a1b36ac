"""Run in the peers' environment: record `tests/fixtures/hosts`, from which the tests of the modern hosts read the
peer's answers. Usage, in an empty directory: peer_host_fixtures.py OUTPUT_DIRECTORY [MODEL ...]

For each model, the peer trains a narrow variant on generated rectangles. Its checkpoint is stored without absolute
paths, with its raw outputs and loss terms on one batch, and its detections and mAP50 on the val images.
"""

import json
import sys
import zipfile
from pathlib import Path

import cv2
import numpy as np
import peer_setup  # noqa: F401
import torch
import yaml
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel

SIDE, BATCH_SIZE, EPOCHS, NARROW_WIDTH = 96, 4, 40, 0.0625
COLORS = {"red": (220, 60, 50), "green": (60, 200, 70), "blue": (50, 80, 230)}


def write_rectangles(split: str, image_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Write a split in YOLO format. Return its RGB images, and rows (n, 6) of image index, label and xyxy."""
    rng, images, rows = np.random.default_rng(seed), np.empty((image_count, SIDE, SIDE, 3), np.uint8), []
    for kind in ("images", "labels"):
        Path(kind, split).mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        image[:], lines = rng.integers(60, 160), []
        for longer_side in sorted(rng.integers(6, 48, rng.integers(2, 6)), reverse=True):
            size = rng.permutation([longer_side, max(round(longer_side * rng.uniform(0.5, 1)), 4)])
            (left, top), label = rng.integers(0, SIDE - size), rng.integers(len(COLORS))
            image[top : top + size[1], left : left + size[0]] = [*COLORS.values()][label] + rng.integers(-25, 25, 3)
            rows.append([index, label, left, top, left + size[0], top + size[1]])
            lines.append(" ".join(map(str, [label, *([left, top] + size / 2) / SIDE, *size / SIDE])))
        cv2.imwrite(f"images/{split}/{index}.png", image[..., ::-1])
        Path(f"labels/{split}/{index}.txt").write_text("\n".join(lines))
    return images, np.array(rows)


def build_crowded_batch(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two images of 2x2 `images`, and rows for 120 random boxes from 2 pixels to the image's size."""
    rng = np.random.default_rng(2)
    sizes = (np.geomspace(3, 2 * SIDE, 120)[:, None] * rng.uniform(0.6, 1, (120, 2))).reshape(60, 2, 2).swapaxes(0, 1)
    corners = rng.uniform(0, 2 * SIDE - sizes.reshape(-1, 2))
    rows = np.column_stack([np.arange(120) // 60, rng.integers(3, size=120), corners, corners + sizes.reshape(-1, 2)])
    return images[:8].reshape(2, 2, 2, SIDE, SIDE, 3).swapaxes(2, 3).reshape(2, 2 * SIDE, 2 * SIDE, 3), rows


def train_narrow_model(name: str) -> Path:
    """Return the checkpoint of the model `name` at a quarter of its width. An existing one is reused."""
    if not (path := Path(f"runs/{name}/weights/last.pt").absolute()).exists():
        config = DetectionModel(f"{name}.yaml", verbose=False).yaml
        config["scales"] = {"n": [config["scales"]["n"][0], NARROW_WIDTH, 1024]}
        Path(f"narrow-{name}.yaml").write_text(yaml.safe_dump(config))
        options = {"optimizer": "AdamW", "lr0": 0.01, "nbs": 16, "batch": 16, "warmup_bias_lr": 0, "mosaic": 0}
        options |= {"data": "data.yaml", "imgsz": SIDE, "epochs": EPOCHS, "project": str(path.parents[2]), "name": name}
        YOLO(f"narrow-{name}.yaml").train(**options, scale=0.1, workers=0, val=False, plots=False, exist_ok=True)
    return path


def record_batch(path: Path, images: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Return the raw outputs, as (batch, priors, values), and the loss terms of the checkpoint in eval mode."""
    model = torch.load(path)["model"].float().eval()
    model.args, model.criterion = get_cfg(), None
    inputs, rows = torch.from_numpy(images).permute(0, 3, 1, 2) / 255, torch.from_numpy(rows).float()
    boxes = torch.cat([(rows[:, 2:4] + rows[:, 4:]) / 2, rows[:, 4:] - rows[:, 2:4]], dim=1) / images.shape[1]
    with torch.no_grad():
        _, outputs = model(inputs)
        terms, _ = model.loss({"img": inputs, "batch_idx": rows[:, 0], "cls": rows[:, 1:2], "bboxes": boxes}, outputs)
    arrays = {"loss_terms": terms.numpy() / len(images)}
    for branch, values in (outputs if "one2one" in outputs else {"one2many": outputs}).items():
        arrays |= {f"{branch}_{key}": values[key][:1].mT.numpy() for key in ("boxes", "scores")}
    return arrays


def record_validation(path: Path, uses_nms: bool) -> dict[str, np.ndarray]:
    """Return the peer's own mAP50, and its detections as rows (n, 7) of image index, xywh, score and label."""
    options = {"data": "data.yaml", "imgsz": SIDE, "rect": False, "save_json": True, "project": str(path.parents[1])}
    metrics = YOLO(path).val(**options, plots=False, workers=0, nms=uses_nms)
    entries = json.loads((metrics.save_dir / "predictions.json").read_text())
    rows = [[entry["image_id"], *entry["bbox"], entry["score"], entry["category_id"] - 1] for entry in entries]
    prefix = "nms" if uses_nms else "nms_free"
    return {f"{prefix}_map50": np.array(metrics.box.map50), f"{prefix}_detections": np.array(rows, np.float32)}


def copy_with_relative_paths(source: Path, target: Path, directory: Path) -> None:
    """Copy the checkpoint `source`, with the paths in its pickle made relative to `directory`."""
    prefix = f"{directory}/".encode()
    with zipfile.ZipFile(source) as archive, zipfile.ZipFile(target, "w") as copy:
        for name in archive.namelist():
            content = archive.read(name)
            if name.endswith("data.pkl"):  # a pickle stores each string's length, which must not change
                content = content.replace(prefix, b".".ljust(len(prefix), b"/"))
            copy.writestr(name, content)


def main() -> None:
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    write_rectangles("train", 128, seed=0)
    images, rows = write_rectangles("val", 24, seed=1)
    crowded_images, crowded_rows = build_crowded_batch(images)
    inputs = {"images": images, "rows": rows, "crowded_images": crowded_images, "crowded_rows": crowded_rows}
    np.savez_compressed(output_directory / "val.npz", **inputs)
    Path("data.yaml").write_text(yaml.safe_dump({"train": "images/train", "val": "images/val", "names": list(COLORS)}))
    for name in sys.argv[2:] or ("yolov8n", "yolo11n", "yolo26n"):
        path = train_narrow_model(name)
        copy_with_relative_paths(path, output_directory / f"{name}.pt", Path.cwd())
        arrays = record_batch(path, images[:BATCH_SIZE], rows[rows[:, 0] < BATCH_SIZE])
        arrays["crowded_loss_terms"] = record_batch(path, crowded_images, crowded_rows)["loss_terms"]
        for uses_nms in (True, False) if "one2one_boxes" in arrays else (True,):
            arrays |= record_validation(path, uses_nms)
        np.savez_compressed(output_directory / f"{name}.npz", **arrays)


if __name__ == "__main__":
    main()
