"""Build a VisDrone root of symlinks for tuning: every sixth training sequence becomes val, and the rest train."""

import argparse
from pathlib import Path

from skyablate.data.images import list_images


def get_sequence_name(image_path: Path) -> str:
    return image_path.name.partition("_")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="VisDrone's root directory")
    parser.add_argument("out", type=Path, help="the output directory, which must be new")
    options = parser.parse_args()
    train_directory = options.root.absolute() / "VisDrone2019-DET-train"
    image_paths = list_images(train_directory / "images")
    val_sequences = sorted(set(map(get_sequence_name, image_paths)))[2::6]
    for image_path in image_paths:
        split_directory = (
            options.out / f"VisDrone2019-DET-{'val' if get_sequence_name(image_path) in val_sequences else 'train'}"
        )
        for path in (image_path, train_directory / "annotations" / f"{image_path.stem}.txt"):
            (split_directory / path.parent.name).mkdir(parents=True, exist_ok=True)
            (split_directory / path.parent.name / path.name).symlink_to(path)


if __name__ == "__main__":
    main()
