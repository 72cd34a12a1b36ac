"""Datasets in VisDrone's format in which each object is a rectangle of its class's color."""

import cv2
import numpy as np

CLASS_COLORS = np.array([(255, 30, 30), (30, 255, 30), (30, 30, 255)])


def write_rectangle_dataset(root, **splits):
    """Write `splits`: lists of ((width, height), objects), where an object is (left, top, width, height, label)."""
    rng = np.random.default_rng(0)
    for split_name, scenes in splits.items():
        directory = root / f"VisDrone2019-DET-{split_name}"
        (directory / "images").mkdir(parents=True)
        (directory / "annotations").mkdir()
        for index, (image_size, objects) in enumerate(scenes):
            image = rng.integers(90, 110, size=(*image_size[::-1], 3), dtype=np.uint8)
            for x, y, width, height, label in objects:
                image[y : y + height, x : x + width] = CLASS_COLORS[label, ::-1]
            (directory / "images" / f"{split_name}_{index}.png").write_bytes(cv2.imencode(".png", image)[1])
            rows = "".join(f"{x},{y},{width},{height},1,{label + 1},0,0\n" for x, y, width, height, label in objects)
            (directory / "annotations" / f"{split_name}_{index}.txt").write_text(rows)
    return root
