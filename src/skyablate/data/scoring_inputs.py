"""Pair a dataset of any format with a detector's output, whose class order may differ."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from skyablate.data.detection_files import read_class_and_image_names, read_detections
from skyablate.data.labels import align_classes
from skyablate.data.readers import coco, hit_uav, visdrone, voc, yolo
from skyablate.data.readers.formats import detect_formats
from skyablate.data.readers.listing import DEFAULT_VAL_FRACTION, DatasetListing, is_dont_care
from skyablate.data.readers.paths import resolve_root
from skyablate.data.readers.text import read_lines
from skyablate.data.yolo_results import has_yolo_results, list_result_files
from skyablate.errors import SkyablateError
from skyablate.records import Detections, Split


def read_scoring_inputs(
    dataset_path: Path,
    detections_path: Path,
    *,
    split_name: str = "val",
    data_format: str | None = None,
    val_fraction: float = 0,
    split_by: str = "sequence",
    class_names: Sequence[str] = (),
    first_class: int | None = None,
) -> tuple[Split, list[Detections]]:
    """Return the split to score and one `Detections` per record.

    `class_names` are the detector's, in its order. With `val_fraction=0`, a single-split dataset is scored whole.
    """
    root, path = resolve_root(dataset_path), resolve_detections_path(detections_path.expanduser())
    is_json = path.suffix.lower() == ".json" and not path.is_dir()
    image_names: list[str] = []
    is_yolo = path.is_dir() and has_yolo_results(path)
    has_class_ids = is_json or is_yolo
    detector_classes: dict[int, str] = {}
    if is_yolo and not class_names:
        class_names = read_yolo_class_names(path)
    if not is_json and not path.is_dir():
        class_names, image_names = read_class_and_image_names(path)
    data_format, *alternatives = [data_format] if data_format else detect_formats(root)
    notes = [f"{root} is read as {data_format}; --format {name} reads its other labels." for name in alternatives[:1]]

    if data_format != "visdrone":
        listing = list_dataset(data_format, root, read_images=not is_json or val_fraction > 0)
        split = _select_split(listing, split_name, val_fraction, split_by, set(image_names))
        detector_classes = dict(zip(listing.label_ids, listing.label_names, strict=False))
        if not class_names and not listing.has_class_order:
            is_from_visdrone = path.is_dir() and not is_yolo and set(split.classes) < set(visdrone.CLASSES)
            class_names = visdrone.CLASSES if is_from_visdrone else split.classes
            notes.append(f"VOC does not number its classes. Assuming {','.join(class_names)}; --classes sets that.")
    elif (root / "images").is_dir() or (root / "annotations").is_dir():
        split = visdrone.read_split_directory(root, root.resolve().name)
    else:
        split = visdrone.read(split_name, str(root))
    if class_names:
        scored_names = [name for name in class_names if not (has_class_ids and is_dont_care(name))]
        split, detector_classes = align_classes(split, scored_names, str(path)), dict(enumerate(class_names))

    detections = read_detections(path, split, first_class, detector_classes)
    empty_count = sum(not len(image_detections.scores) for image_detections in detections)
    if has_class_ids and 2 * empty_count > len(detections):
        notes.append(f"{empty_count:,} of {len(detections):,} images have no detections; their objects are misses.")
    return replace(split, notes=(*split.notes, *notes)), detections


def read_yolo_class_names(directory: Path) -> list[str]:
    """Return the names in the `classes.txt` in or beside a `directory` of YOLO results, or [] if there is none."""
    class_lists = filter(Path.is_file, (directory / "classes.txt", directory.parent / "classes.txt"))
    return next((list(read_lines(file).values()) for file in class_lists if has_yolo_results(directory)), [])


def resolve_detections_path(path: Path) -> Path:
    """Resolve a run or prediction directory to its detections file, or to its directory of text results."""
    if not path.is_dir() or list_result_files(path):
        return path
    for name in ("detections.npz", "detections.json"):
        if (path / name).is_file():
            return path / name
    if (path / "labels").is_dir() and list_result_files(path / "labels"):
        return path / "labels"
    raise SkyablateError(f"{path} contains no detections.npz, detections.json, or VisDrone or YOLO results (.txt).")


def list_dataset(data_format: str, root: Path, read_images: bool) -> DatasetListing:
    if data_format == "coco":
        listing = coco.list_dataset(root, read_images)
        # Sampling a val split needs the image digests.
        return listing if read_images or "val" in listing.assign_subsets(0) else coco.list_dataset(root)
    if data_format == "hit_uav":
        return voc.list_dataset(hit_uav.find_voc_root(root), names=voc.HIT_UAV_CLASSES)
    return voc.list_dataset(root) if data_format == "voc" else yolo.list_dataset(root)


def _select_split(
    listing: DatasetListing, name: str, val_fraction: float, split_by: str, image_names: set[str]
) -> Split:
    if image_names and name == "val" and listing.is_val_sampled(DEFAULT_VAL_FRACTION):
        # A run's detections name the images that were sampled, whatever its `val_share` and `split_seed`.
        split = replace(listing, readers={name: listing.readers[listing.training_subset]}).build_split(name, 0)
        records = tuple(record for record in split.records if record.name in image_names)
        return replace(split, records=records) if len(records) == len(image_names) else split
    has_split = name in listing.assign_subsets(val_fraction)
    return listing.build_split(name, val_fraction if has_split else DEFAULT_VAL_FRACTION, split_by=split_by)
