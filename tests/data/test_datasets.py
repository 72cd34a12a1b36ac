import hashlib
from collections import Counter

import numpy as np
import pytest
import torch

from rectangle_dataset import CLASS_COLORS, write_rectangle_dataset
from skyablate.builders import build_dataset
from skyablate.data.loader import EpochSeededSampler
from skyablate.data.readers import visdrone
from support import compose_settings, load_epochs, write_visdrone

HORIZONTAL_FLIP = "+augment.transforms.horizontal={_target_:albumentations.HorizontalFlip,p:0.5}"
VERTICAL_FLIP = "+augment.transforms.vertical={_target_:albumentations.VerticalFlip,p:0.5}"
SMALL_OBJECTS = [(x, y, 12, 16, 0) for x in range(30, 900, 110) for y in (40, 640)]
RARE_OBJECT, LARGE_OBJECT = (950, 350, 14, 14, 1), (300, 150, 400, 380, 2)


@pytest.fixture(scope="module")
def noise_split(tmp_path_factory):
    return visdrone.read("train", str(write_visdrone(tmp_path_factory.mktemp("dataset"), train=8)))


@pytest.fixture(scope="module")
def rectangle_split(tmp_path_factory):
    objects = [*SMALL_OBJECTS, RARE_OBJECT, LARGE_OBJECT]
    scenes = [((1000, 700), objects), ((90, 60), [(40, 20, 12, 16, 0)]), ((300, 200), [])]
    return visdrone.read("train", str(write_rectangle_dataset(tmp_path_factory.mktemp("dataset"), train=scenes)))


def build_mosaic_dataset(split, *overrides):
    return build_dataset(compose_settings("budget=paper", "model=yolov5n", "resolution=128", *overrides), split, 32)


def build_crop_dataset(split, *overrides):
    return build_dataset(compose_settings("budget=paper", "model=sky_n", *overrides), split, 16)


def hash_epochs(dataset, epochs=(0, 1), num_workers=0):
    """Return a digest of the images and targets of each of `epochs`."""
    digests = []
    for batches in load_epochs(dataset, 3, epochs, num_workers):
        tensors = [tensor for images, targets in batches for tensor in (images, *targets)]
        digests.append(hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest())
    return digests


@pytest.mark.slow
def test_mosaic_dataset_depends_on_seed_and_epoch_but_not_on_the_model(noise_split):
    expected = hash_epochs(build_mosaic_dataset(noise_split))
    assert len({*expected, *hash_epochs(build_mosaic_dataset(noise_split, "seed=1"))}) == 4
    assert hash_epochs(build_mosaic_dataset(noise_split, "neck=bifpn")) == expected


@pytest.mark.slow
def test_loader_with_prefetching_workers_restarts_at_the_requested_epoch(noise_split):
    dataset = build_mosaic_dataset(noise_split)
    expected, actual = (hash_epochs(dataset, [0, 1, 5, 5], num_workers) for num_workers in (0, 2))
    assert actual == expected
    assert actual[1] != actual[2] == actual[3]


def test_sampler_covers_the_dataset_once_per_pass_and_repeats_no_key():
    indices = [index for _, index in EpochSeededSampler(5, 13, 0, 0, 1).iterate_keys(0)]
    assert len(set(indices)) == 13
    assert sorted(index % 5 for index in indices[:5]) == sorted(index % 5 for index in indices[5:10]) == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_transform_pipeline_flips_independently_across_workers_and_epochs(tmp_path):
    split = visdrone.read("train", str(write_visdrone(tmp_path, train=2, size=(128, 128))))
    dataset = build_mosaic_dataset(split, "augment=none", HORIZONTAL_FLIP, VERTICAL_FLIP)
    # In every image, the box of class 0 is at (60, 50), 9 wide and 18 high.
    corners = [
        [tuple(box[:2].round().tolist()) for _, targets in batches for box in targets.boxes[targets.labels == 0]]
        for batches in load_epochs(dataset, 20, [0, 1], 2, 200)
    ]
    assert corners[0] != corners[1]
    corner_counts = Counter(corners[0] + corners[1])
    assert set(corner_counts) == {(60, 50), (59, 50), (60, 60), (59, 60)}
    assert all(75 < count < 125 for count in corner_counts.values())


def test_mosaic_dataset_boxes_stay_aligned_with_their_objects(noise_split):
    dataset, car_count = build_mosaic_dataset(noise_split, "augment.transforms.colour.value=0", VERTICAL_FLIP), 0
    for batches in load_epochs(dataset, 4, range(4)):
        for images, targets in batches:
            for box, label, image_index in zip(*targets, strict=True):
                if label == 3:
                    x1, y1, x2, y2 = box.round().int().tolist()
                    assert (images[image_index, y1 + 1 : y2 - 1, x1 + 1 : x2 - 1] > 200).all()
                    car_count += 1
    assert car_count > 20


def test_transform_pipeline_drops_boxes_that_leave_the_image(noise_split):
    shift = "+augment.transforms.shift={_target_:albumentations.Affine,translate_percent:0.5,p:1}"
    datasets = build_mosaic_dataset(noise_split), build_mosaic_dataset(noise_split, shift)
    box_count, shifted_box_count = (sum(len(dataset[0, index].boxes) for index in range(8)) for dataset in datasets)
    assert 0 < shifted_box_count < box_count


def test_mosaic_dataset_disables_mosaic_in_the_final_epochs(noise_split):
    overrides = ("epochs=2", "augment.final_epochs_without_mosaic=1", "augment.scale=0", "augment.translate=0")
    dataset = build_mosaic_dataset(noise_split, *overrides)
    box_counts = [{len(dataset[epoch, index].boxes) for index in range(8)} for epoch in (0, 1)]
    assert box_counts[0] != {2}
    assert box_counts[1] == {2}


@pytest.mark.parametrize("overrides", [(), ("resolution=600",), ("crops.side=208", "crops.patch=32")])
def test_crop_dataset_boxes_stay_aligned_with_their_objects(rectangle_split, overrides):
    dataset, checked_count = build_crop_dataset(rectangle_split, *overrides), 0
    for index in range(30):
        image, boxes = dataset[0, index]
        assert image.shape == (dataset.image_size, dataset.image_size, 3)
        assert ((boxes[:, :4] >= 0) & (boxes[:, :4] <= dataset.image_size)).all()
        for *box, label in boxes:
            # At resolution=600 the smallest image is upscaled by 7, which blurs the edges of its object.
            margin = 5 if overrides == ("resolution=600",) and max(np.subtract(box[2:], box[:2])) > 40 else 1
            (left, top), (right, bottom) = np.ceil(box[:2]).astype(int) + margin, np.floor(box[2:]).astype(int) - margin
            interior = image[top : max(bottom, 0), left : max(right, 0)].astype(int)
            assert (abs(interior - CLASS_COLORS[int(label)]) < 60).all()
            checked_count += interior.size > 0
    assert checked_count > 60


def test_crop_dataset_without_zoom_preserves_the_size_of_small_and_large_objects(rectangle_split):
    dataset = build_crop_dataset(rectangle_split, "augment.scale=0", "crops.on_objects=1")
    boxes = np.concatenate([dataset[0, index].boxes for index in range(40)])
    size_counts = Counter((round(x2 - x1), round(y2 - y1), int(label)) for x1, y1, x2, y2, label in boxes)
    assert size_counts.most_common(1)[0][0] == SMALL_OBJECTS[0][2:]
    assert size_counts[LARGE_OBJECT[2:]] >= 2


@pytest.mark.parametrize(("rarity", "expected_fraction"), [(0, 1 / 18), (0.5, 1 / (1 + 17**0.5)), (1, 1 / 2)])
def test_crop_dataset_oversamples_a_rare_class(rectangle_split, rarity, expected_fraction):
    dataset = build_crop_dataset(rectangle_split, f"crops.rarity={rarity}", "crops.on_objects=1")
    rng = np.random.default_rng(0)
    object_indices = [dataset._sample_object(100, rng) for _ in range(3000)]
    assert np.mean(dataset._object_sizes[object_indices] == 14) == pytest.approx(expected_fraction, abs=0.025)


def test_crop_dataset_epoch_has_as_many_pixels_as_the_images(rectangle_split):
    assert len(build_crop_dataset(rectangle_split, "crops.side=256")) == 12  # 765,400 / 65,536


@pytest.mark.slow
def test_crop_dataset_depends_on_seed_and_epoch_but_not_on_num_workers(rectangle_split):
    def load_images(epoch, num_workers, *overrides):
        dataset = build_crop_dataset(rectangle_split, "crops.side=256", *overrides)
        (batches,) = load_epochs(dataset, 2, [epoch], num_workers, 18)
        return torch.cat([batch.images for batch in batches])

    expected = load_images(0, 0)
    assert len(expected) == len({image.numpy().tobytes() for image in expected}) == 18
    assert torch.equal(expected, load_images(0, 2))
    assert not torch.equal(expected, load_images(0, 0, "seed=1"))
    assert not torch.equal(expected, load_images(1, 0))
