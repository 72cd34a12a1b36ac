"""Time the readers and `skyablate data check` on one large generated dataset, written in each of the four formats.

The images are tiny, so the times are those of finding, parsing and checking files, and not of decoding photographs.
"""

import argparse
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from peer import SKYABLATE, time_command

from skyablate.data.readers.visdrone import CLASSES

WIDTH, HEIGHT = 96, 64
BOXES_PER_IMAGE = 20
FORMATS = ("visdrone", "yolo", "coco", "voc")
READ_CODE = "from skyablate.data.readers.{0} import read; read('train', {1!r}); read('val', {1!r})"


def format_visdrone(rows: list[list[int]]) -> str:
    return "".join(f"{x},{y},{width},{height},1,{label + 1},0,0\n" for x, y, width, height, label in rows)


def format_yolo(rows: list[list[int]]) -> str:
    return "".join(
        f"{label} {(x + width / 2) / WIDTH:.6f} {(y + height / 2) / HEIGHT:.6f} "
        f"{width / WIDTH:.6f} {height / HEIGHT:.6f}\n"
        for x, y, width, height, label in rows
    )


def format_voc(rows: list[list[int]]) -> str:
    objects = "".join(
        f"<object><name>{CLASSES[label]}</name><difficult>0</difficult><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
        f"<xmax>{x + width}</xmax><ymax>{y + height}</ymax></bndbox></object>\n"
        for x, y, width, height, label in rows
    )
    return f"<annotation><size><width>{WIDTH}</width><height>{HEIGHT}</height></size>\n{objects}</annotation>"


def format_coco(rows_by_image: list[list[list[int]]]) -> str:
    size = {"width": WIDTH, "height": HEIGHT}
    images = [{"id": index, "file_name": f"{index}.jpg", **size} for index in range(len(rows_by_image))]
    objects = ((image_id, box, label) for image_id, rows in enumerate(rows_by_image) for *box, label in rows)
    annotations = [
        {"id": index, "image_id": image_id, "category_id": label, "bbox": box, "iscrowd": 0}
        for index, (image_id, box, label) in enumerate(objects)
    ]
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES)]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def generate_dataset(root: Path, image_count: int) -> None:
    rng = np.random.default_rng(0)
    for split, split_size in (("train", image_count - image_count // 10), ("val", image_count // 10)):
        image_directory = root / "images" / split
        image_directory.mkdir(parents=True)
        for index in range(split_size):
            cv2.imwrite(str(image_directory / f"{index}.jpg"), rng.integers(256, size=(HEIGHT, WIDTH), dtype=np.uint8))
        rows_by_image = rng.integers([0, 0, 4, 4, 0], [70, 40, 24, 24, 10], (split_size, BOXES_PER_IMAGE, 5)).tolist()
        for name in FORMATS:
            (root / name / split).mkdir(parents=True)
            (root / name / split / "images").symlink_to(image_directory)
        (root / "coco" / split / "_annotations.coco.json").write_text(format_coco(rows_by_image))
        for name, pattern, format_rows in (
            ("visdrone", "annotations/{}.txt", format_visdrone),
            ("yolo", "labels/{}.txt", format_yolo),
            ("voc", "Annotations/{}.xml", format_voc),
        ):
            (root / name / split / pattern).parent.mkdir()
            for index, rows in enumerate(rows_by_image):
                (root / name / split / pattern.format(index)).write_text(format_rows(rows))
    (root / "yolo" / "classes.txt").write_text("\n".join(CLASSES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=20_000)
    parser.add_argument("--folder", dest="directory", type=Path, help="where to keep and reuse the generated dataset")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_path:
        root = options.directory or Path(temporary_path, "set")
        if not root.exists():
            generate_dataset(root, options.images)
        print(f"{len(list(root.glob('images/*/*.jpg'))):,} images of {BOXES_PER_IMAGE} boxes; seconds, whole process")
        for name in FORMATS:
            time_with_cache = partial(time_command, directory=Path(), SKYABLATE_CACHE=str(Path(temporary_path, name)))
            check_seconds = time_with_cache([SKYABLATE, "data", "check", root / name, "--no-sheet"])
            read_seconds = time_with_cache([sys.executable, "-c", READ_CODE.format(name, str(root / name))])
            print(f"{name:9} data check, cold cache {check_seconds:.1f}; cached read {read_seconds:.1f}", flush=True)


if __name__ == "__main__":
    main()
