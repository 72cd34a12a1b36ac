"""Pascal VOC: one XML file per image, with splits defined by `ImageSets/Main` or by directories."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from skyablate.data.readers import listing, paths, visdrone
from skyablate.data.readers.listing import (
    DEFAULT_SPLIT_BY,
    DEFAULT_VAL_FRACTION,
    DatasetListing,
    LabelEntry,
    Subset,
    is_dont_care,
)
from skyablate.data.readers.paths import ImageIndex, filter_by_suffix, get_basename, get_dirname, strip_suffix
from skyablate.data.readers.text import quote_value, read_lines
from skyablate.data.readers.voc_xml import VocAnnotation, read_annotations
from skyablate.errors import SkyablateError, format_suggestion
from skyablate.records import Split

HIT_UAV_CLASSES = ("Person", "Car", "Bicycle", "OtherVehicle")
_CLASS_LIST_FILES = ("labelmap.txt", "classes.txt", "predefined_classes.txt")

AnnotationsByImage = dict[str, tuple[str, VocAnnotation]]  # image file -> (XML file, annotation)


def read(
    split: str,
    root: str,
    names: Sequence[str] | None = None,
    val_share: float = DEFAULT_VAL_FRACTION,
    split_seed: int = 0,
    split_by: str = DEFAULT_SPLIT_BY,
) -> Split:
    """Read `split` from the directory `root`. `names` sets the classes and their order."""
    return list_dataset(paths.resolve_root(root), names).build_split(split, val_share, split_seed, split_by)


def list_dataset(root: Path, names: Sequence[str] | None = None) -> DatasetListing:
    """Parse every XML file under `root`, and determine the classes and the images of each split."""
    files = paths.list_files_recursively(root)
    image_index = ImageIndex(root, files)
    if not (annotations := _match_annotations(root, filter_by_suffix(".xml", files), image_index)):
        raise SkyablateError(
            f"{root} contains no Pascal VOC files: XML with the root <annotation>.{paths.make_wrong_format_hint(root)}"
        )
    first_files = {name: file for file, annotation in reversed(annotations.values()) for name in annotation.class_names}
    declared = listing.parse_class_names(names) or _read_class_list(root, files) or _match_public_classes(first_files)
    undeclared = sorted(first_files.keys() - set(declared))
    if declared and (unknown := [name for name in undeclared if not is_dont_care(name)]):
        raise SkyablateError(
            f"{root / first_files[unknown[0]]} has the class {quote_value(unknown[0])}, which is not among the "
            f"dataset's: {', '.join(declared)}.{format_suggestion(unknown[0], declared)}"
        )
    class_indices = {name: index for index, name in enumerate([*declared, *undeclared])}
    images_by_split = _read_image_sets(root, files, image_index) or _group_by_directory(image_index, annotations)

    def build_entry(image: str) -> LabelEntry:
        file, annotation = annotations.get(image) or ("", VocAnnotation())
        labels = np.array([class_indices[name] for name in annotation.class_names], np.int64)
        return LabelEntry(
            root / image, root / file, annotation.boxes, labels, annotation.is_difficult, declared_size=annotation.size
        )

    def build_subset(images: list[str]) -> Subset:
        unlabeled = [image for image in images if image not in annotations]
        return Subset(list(map(build_entry, images)), listing.describe_unlabeled_images(unlabeled, len(images), root))

    notes = []
    if unused := sorted(annotations.keys() - {image for images in images_by_split.values() for image in images}):
        notes.append(f"{len(unused):,} labeled images of {root} are in no list of ImageSets/Main: {unused[0]}")
    readers = {split: partial(build_subset, images) for split, images in images_by_split.items()}
    return DatasetListing(root, list(class_indices), readers, notes, has_class_order=bool(declared))


def _match_annotations(root: Path, xml_files: Sequence[str], image_index: ImageIndex) -> AnnotationsByImage:
    annotations: AnnotationsByImage = {}
    for file, annotation in read_annotations(root, xml_files).items():
        path, filename = f"{root}/{file}", get_basename(annotation.filename.replace("\\", "/"))
        # Try the XML file's stem first: <filename> becomes stale when images are renamed.
        image = image_index.find_image(get_dirname(file), paths.get_stem(file), path, filename)
        image = image or image_index.find_image(get_dirname(file), strip_suffix(filename), path, filename)
        for name in (paths.get_stem(file), filename):
            image = image or image_index.find_respelled_image(get_dirname(file), name, path)
        if image is None:
            raise SkyablateError(f"The label file {path} has no image under {root}. Add the image or remove the file.")
        if image in annotations:
            raise SkyablateError(f"{root / annotations[image][0]} and {path} both label {root / image}. Remove one.")
        annotations[image] = file, annotation
    return annotations


def _read_class_list(root: Path, files: Sequence[str]) -> list[str]:
    """Return the names in the class list with the smallest directory depth, or [] if there is none."""
    candidates = [file for file in files if get_basename(file) in _CLASS_LIST_FILES]
    if not candidates:
        return []
    file = min(candidates, key=lambda file: file.count("/"))
    lines = list(read_lines(root / file).values())
    if get_basename(file) != "labelmap.txt":
        return lines
    # CVAT's rows are `name:color:parts:actions`, and it adds a class for the background of masks.
    return [name for line in lines if line[0] != "#" and (name := line.rsplit(":", 3)[0]) != "background"]


def _match_public_classes(class_names: Iterable[str]) -> list[str]:
    """Return the official class order if these are a public dataset's classes, so that its copies score the same."""
    used = {name for name in class_names if not is_dont_care(name)}
    return next((list(official) for official in (visdrone.CLASSES, HIT_UAV_CLASSES) if used == set(official)), [])


def _read_image_sets(root: Path, files: Sequence[str], image_index: ImageIndex) -> dict[str, list[str]]:
    """Return the images of each split that has a list in `ImageSets`."""
    images_by_split: dict[str, list[str]] = defaultdict(list)
    for file in filter_by_suffix(".txt", files):
        base, separator, list_name = f"/{file}".rpartition("/ImageSets/")
        # This skips the per-class lists next to train.txt, such as car_train.txt.
        if not separator or not (split := paths.parse_split_name(strip_suffix(list_name.removeprefix("Main/")))):
            continue
        for line_number, line in read_lines(root / file).items():
            directory, _, name = (f"{base[1:]}/" + line.replace("\\", "/")).rpartition("/")
            context = f"{root}/{file}, line {line_number}"
            image = image_index.find_image(directory, name, context, split=split)
            image = image or image_index.find_image(directory, strip_suffix(name), context, name, split)
            image = image or image_index.find_respelled_image(directory, name, context, split)
            if image is None:
                raise SkyablateError(f"{context}: there is no image {quote_value(line)} under {root}.")
            images_by_split[split].append(image)
    if "trainval" in images_by_split and "train" not in images_by_split:
        val_images = set(images_by_split.get("val", ()))
        images_by_split["trainval"] = [image for image in images_by_split["trainval"] if image not in val_images]
    return {split: list(dict.fromkeys(images)) for split, images in images_by_split.items()}


def _group_by_directory(image_index: ImageIndex, annotations: AnnotationsByImage) -> dict[str, list[str]]:
    """Group all images of labeled directories by split, because labelImg writes no file for an empty image."""
    labeled_directories = set(map(get_dirname, annotations))
    images_by_split = defaultdict(list)
    for image in image_index.images:
        if get_dirname(image) in labeled_directories:
            split = paths.infer_split(get_dirname(image))
            if split == paths.UNSPLIT and image in annotations:
                split = paths.infer_split(get_dirname(annotations[image][0]))
            images_by_split[split].append(image)
    return images_by_split
