"""A small dataset, and writers that save it in each label format. A box is (class name, x, y, width, height)."""

import json
import zlib

import numpy as np
from PIL import Image

from skyablate.data.readers.visdrone import CLASSES

WIDTH, HEIGHT = 96, 64
TWO_BOXES = [("car", 10, 20, 32, 32), ("pedestrian", 61, 7, 5, 11)]
TRAIN = {f"t{index}": [("car", 4 * index, 20, 32, 32), (CLASSES[index], 61, 7, 9, 11)] for index in range(10)}
VAL = {"v0": TWO_BOXES, "v1": [("bus", 0, 0, 47, 21), ("car", 70, 41, 26, 23)], "v2": []}
SPLITS = {"train": TRAIN, "val": VAL}
MINIMAL_SPLITS = {"train": {"t0": TRAIN["t0"]}, "val": {"v0": TWO_BOXES}}


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_noise_image(path, boxes=(), size=(WIDTH, HEIGHT)):
    """Write noise that is seeded by the file's stem, with `boxes` filled in white."""
    pixels = np.random.default_rng(zlib.crc32(path.stem.encode())).integers(100, size=(*size[::-1], 3), dtype=np.uint8)
    for _, x, y, width, height in boxes:
        pixels[y : y + height, x : x + width] = 255
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def format_visdrone_labels(boxes):
    return "".join(f"{x},{y},{w},{h},1,{CLASSES.index(name) + 1},0,0\n" for name, x, y, w, h in boxes)


def format_yolo_labels(boxes, size=(WIDTH, HEIGHT)):
    width, height = size
    return "".join(
        f"{CLASSES.index(name)} {(x + w / 2) / width:.6f} {(y + h / 2) / height:.6f} {w / width:.6f} {h / height:.6f}\n"
        for name, x, y, w, h in boxes
    )


def format_voc_labels(boxes, header="", size=(WIDTH, HEIGHT)):
    """Return XML with one object per line, from line 2. Strings after a box's five values go inside its <object>."""
    objects = "".join(
        f"<object><name>{name}</name>{''.join(extra_tags)}<bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
        f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>\n"
        for name, x, y, w, h, *extra_tags in boxes
    )
    size_tag = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation>{header}{size_tag}\n{objects}</annotation>\n"


def build_coco_document(images, file_name="{}.jpg", first_id=1, classes=CLASSES, size=(WIDTH, HEIGHT)):
    annotations = [
        {"image_id": image_id, "category_id": classes.index(name) + first_id, "bbox": box, "area": box[2] * box[3]}
        for image_id, boxes in enumerate(images.values(), first_id)
        for name, *box in boxes
    ]
    return {
        "images": [
            {"id": image_id, "file_name": file_name.format(stem), "width": size[0], "height": size[1]}
            for image_id, stem in enumerate(images, first_id)
        ],
        "categories": [{"id": category_id, "name": name} for category_id, name in enumerate(classes, first_id)],
        "annotations": [{"id": index, "iscrowd": 0, **fields} for index, fields in enumerate(annotations, first_id)],
    }


def write_layout(root, image_pattern, label_pattern=None, format_labels=None, splits=SPLITS):
    """Write the images and label files of `splits`. The path patterns contain {split} and {stem}."""
    for split, images in splits.items():
        for stem, boxes in images.items():
            write_noise_image(root / image_pattern.format(split=split, stem=stem), [box[:5] for box in boxes])
            if label_pattern:
                write_file(root / label_pattern.format(split=split, stem=stem), format_labels(boxes))
    return root


def write_dataset(root, data_format, splits=SPLITS):
    """Write `splits` in the most common layout of `data_format`."""
    if data_format == "visdrone":
        patterns = "{split}/images/{stem}.jpg", "{split}/annotations/{stem}.txt"
        return write_layout(root, *patterns, format_visdrone_labels, splits)
    if data_format == "yolo":
        split_keys = "".join(f"{split}: images/{split}\n" for split in splits)
        write_file(root / "data.yaml", f"{split_keys}names: [{', '.join(CLASSES)}]\n")
        return write_layout(root, "images/{split}/{stem}.jpg", "labels/{split}/{stem}.txt", format_yolo_labels, splits)
    if data_format == "coco":
        for split, images in splits.items():
            write_file(root / f"annotations/instances_{split}2017.json", json.dumps(build_coco_document(images)))
        return write_layout(root, "{split}2017/{stem}.jpg", splits=splits)
    for split, images in splits.items():
        write_file(root / f"ImageSets/Main/{split}.txt", "\n".join(images))
    return write_layout(root, "JPEGImages/{stem}.jpg", "Annotations/{stem}.xml", format_voc_labels, splits)


def extract_boxes(split):
    """Return the boxes of `split` by image name, in the form of `TRAIN` and `VAL`."""
    return {
        record.name: [
            (split.classes[label], left, top, right - left, bottom - top)
            for label, (left, top, right, bottom) in zip(record.labels, record.boxes.tolist(), strict=True)
        ]
        for record in split.records
    }


def snapshot_directory(root):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in root.rglob("*")}
