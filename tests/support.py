"""Builders that many test files share."""

from functools import cache

import cv2
import numpy as np
import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from skyablate.builders import build_detector
from skyablate.config.composer import Composer
from skyablate.config.groups import CONF_DIRECTORY
from skyablate.config.instantiate import instantiate_partial
from skyablate.data.loader import EpochSeededSampler, SharedBufferLoader
from skyablate.structures import Batch, Targets
from skyablate.training.lr_scheduler import Schedule
from skyablate.training.progress import StepProgress

# A run of about a second.
TINY = (
    "data.scenes.train=8",
    "data.scenes.val=4",
    "data.scenes.test=3",
    "resolution=320",
    "budget.narrow=0.125",
    "batch_size=4",
    "epochs=2",
    "device=cpu",
)


@cache
def compose_settings(*overrides):
    return Composer().compose_settings(overrides)


def list_distinct_presets():
    """Return the `model` options, with only the last of those that differ in nothing but `scale`."""
    names_by_content = {}
    for path in sorted(CONF_DIRECTORY.glob("model/*.yaml")):
        content = yaml.safe_load(path.read_text("utf-8")) or {}
        selections = [entry for entry in content.pop("defaults", []) if "override /scale" not in entry]
        names_by_content[repr((selections, content))] = path.stem
    return list(names_by_content.values())


def build_test_detector(*overrides, classes=10):
    return build_detector(compose_settings(*overrides), classes)


def build_schedule(settings, step, epochs=10, steps_per_epoch=50, batch_size=8):
    progress = StepProgress(epochs, steps_per_epoch)
    progress.step = step
    return Schedule(settings.schedule, instantiate_partial("scheduler", settings.scheduler), progress, batch_size)


def load_epochs(dataset, batch_size, epochs, num_workers=0, epoch_length=None, rank=0, world_size=1):
    """Yield the batches of each of `epochs` as a list, copied out of the loader's buffers."""
    sampler = EpochSeededSampler(len(dataset), epoch_length or len(dataset), dataset.seed, rank, world_size)
    loader = SharedBufferLoader(dataset, sampler, batch_size, num_workers, lambda: epoch)
    for epoch in epochs:  # noqa: B007 (the loader reads it)
        yield [batch._replace(images=batch.images.clone()) for batch in loader]


def calibrate_batch_norms(detector, images=None):
    """Return `detector` in eval mode with the statistics of `images`. The initial statistics give a constant output."""
    for module in detector.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = 1
    with torch.no_grad():
        detector(torch.rand(2, 3, 128, 128, generator=torch.Generator().manual_seed(0)) if images is None else images)
    return detector.eval()


def make_targets(*rows):
    """Each row is image, label, x1, y1, x2, y2."""
    table = torch.tensor(rows, dtype=torch.float32).reshape(-1, 6)
    return Targets(table[:, 2:], table[:, 1].long(), table[:, 0].long())


def make_random_batch(side=96):
    """Two noise images, with a box for the anchors of each level."""
    pixels = torch.randint(256, (2, side, side, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return Batch(pixels, make_targets((0, 1, 10, 12, 25, 33), (1, 0, 20, 9, 70, 61), (1, 2, 3, 5, 93, 90)))


class OperationRecorder(TorchDispatchMode):
    """Records the name of every operation in its block, and the bytes of all that they allocate."""

    def __init__(self):
        super().__init__()
        self.names, self.bytes = [], 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.names.append(operation.overloadpacket.__name__)
        result = operation(*arguments, **(keywords or {}))
        if not operation.is_view:
            self.bytes += sum(leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result


def write_visdrone(root, train=4, val=2, size=(128, 96)):
    """A data set in VisDrone's layout: noise images, each with a bright car, a person and an ignored region."""
    rng = np.random.default_rng(0)
    for split, count in {"train": train, "val": val}.items():
        directory = root / f"VisDrone2019-DET-{split}"
        (directory / "images").mkdir(parents=True)
        (directory / "annotations").mkdir()
        for index in range(count):
            pixels = rng.integers(100, size=(size[1], size[0], 3), dtype=np.uint8)
            pixels[20:40, 10 + index : 40 + index] = 255
            (directory / "images" / f"{split}_{index}.png").write_bytes(cv2.imencode(".png", pixels)[1])
            rows = f"{10 + index},20,30,20,1,4,0,0\n60,50,9,18,1,1,0,0\n90,10,20,20,0,0,0,0\n"
            (directory / "annotations" / f"{split}_{index}.txt").write_text(rows)
    return root
