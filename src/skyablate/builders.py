"""Build the objects that settings describe. The builders supply the channel counts; no part receives a config."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from hydra.utils import get_object
from torch import nn

from skyablate.config.instantiate import instantiate_partial
from skyablate.config.schema import PartConfig, Settings
from skyablate.data.datasets import CropDataset, MosaicDataset
from skyablate.data.image_cache import ResizedImageCache
from skyablate.data.preprocessing import Preprocessor, pad_to_stride
from skyablate.data.transforms import TransformPipeline
from skyablate.detection import Criterion, DualCriterion, TaskAligned
from skyablate.errors import SkyablateError
from skyablate.models import TimmBackbone
from skyablate.models.detector import Detector
from skyablate.models.kit import Kit
from skyablate.models.placement import insert_attention, insert_blocks, replace_activations
from skyablate.models.weights import TransferReport, fork_rng, read_weights, reseed_convolutions, transfer_weights
from skyablate.records import Split
from skyablate.structures import get_stride
from skyablate.utils.processes import disable_telemetry


def build_detector(settings: Settings, num_classes: int) -> Detector:
    """Build the detector in channels-last format, with random weights that depend on `settings.seed`."""

    def build_part(key: str, *arguments: Any) -> Any:
        with fork_rng(settings.seed, key):
            return instantiate_partial(key, getattr(settings, key))(*arguments)

    def build_upsample(channels: int) -> nn.Module:
        # Its own random numbers leave those of the neck's other layers as they are with `upsample=nearest`.
        with fork_rng(settings.seed, f"upsample {channels}"):
            return upsample_factory(channels)

    upsample_factory = instantiate_partial("upsample", settings.upsample)
    max_depth = settings.budget.max_depth or math.inf
    kit = Kit(
        width=settings.scale.width * settings.budget.narrow,
        depth=min(settings.scale.depth, max_depth),
        stem=instantiate_partial("stem", settings.stem),
        body=_instantiate_with_hints("body", settings.body, "site"),
        pool=instantiate_partial("pool", settings.pool) if settings.pool else None,
        fusion=instantiate_partial("fusion", settings.fusion),
        upsample=build_upsample,
        downsample=instantiate_partial("downsample", settings.downsample),
        max_channels=settings.scale.max_channels,
        is_large_scale=settings.scale.large,
        node_widths=settings.laterals.node_widths,
    )
    backbone = build_part("backbone", kit, settings.levels.backbone)
    neck_kit = kit._replace(depth=min(settings.scale.neck_depth or settings.scale.depth, max_depth))
    neck = build_part("neck", neck_kit, backbone.channels, settings.levels.heads)
    refine = build_part("refine", neck.channels) if settings.refine else nn.Identity()
    assigner = build_part("assigner", settings.levels.heads)
    head = build_part("head", kit, neck.channels, num_classes, assigner.priors_per_cell)
    if settings.head.get("one_to_one") and not isinstance(assigner, TaskAligned):
        raise SkyablateError("head.one_to_one=true, as in head=nms_free, needs assigner=task_aligned.")

    detector = Detector(backbone, neck, refine, head, assigner, get_stride(settings.levels.backbone[-1]))
    reseed_convolutions(detector, settings.seed)
    insert_blocks(detector, _instantiate_with_hints("block", settings.block, "hidden_ratio"), settings.seed)
    if settings.attention:
        attention_factory = instantiate_partial("attention", settings.attention)
        insert_attention(detector, attention_factory, settings.placement.sites, settings.seed)
    replace_activations(detector, instantiate_partial("activation", settings.activation))
    return detector.to(memory_format=torch.channels_last)


def _instantiate_with_hints(key: str, config: PartConfig, *hint_names: str) -> Callable[..., Any]:
    """Like `instantiate_partial`, but drop each keyword of `hint_names` that the target lacks or `config` sets."""
    factory, parameters = instantiate_partial(key, config), inspect.signature(get_object(config["_target_"])).parameters
    dropped_names = {name for name in hint_names if name not in parameters or name in config}
    return lambda *arguments, **keywords: factory(
        *arguments, **{name: value for name, value in keywords.items() if name not in dropped_names}
    )


def load_initial_weights(detector: Detector, settings: Settings, *, resuming: bool) -> TransferReport | None:
    """Load the backbone's pretrained weights, then `settings.weights`, whose report is returned if it is set.

    Pretrained weights are not downloaded if `settings.weights` or a checkpoint (`resuming`) will overwrite them.
    """
    weights = None if settings.weights is None else read_weights(Path(settings.weights))
    if isinstance(detector.backbone, TimmBackbone) and not resuming:
        stored_shapes = {name: tensor.shape for name, tensor in weights.tensors.items()} if weights else {}
        backbone_state = detector.backbone.borrowed.state_dict(prefix="backbone.borrowed.")
        if any(stored_shapes.get(name) != tensor.shape for name, tensor in backbone_state.items()):
            detector.backbone.load_pretrained()
    return transfer_weights(weights, detector) if weights else None


def build_criterion(settings: Settings) -> Criterion:
    """Build the criterion with its box loss, which is a function or, if its `_target_` is a class, an instance."""
    with fork_rng(settings.seed, "criterion"):
        box_loss = instantiate_partial("loss", settings.loss)
        if isinstance(get_object(settings.loss["_target_"]), type):
            box_loss = box_loss()
        criterion = instantiate_partial("criterion", settings.criterion)(box_loss, settings.sample_side)
    return cast(Criterion, DualCriterion(criterion)) if settings.head.get("one_to_one") else criterion


def build_optimizer_factory(settings: Settings) -> Callable[..., torch.optim.Optimizer]:
    """Return a constructor that takes the parameter groups, and `head`, `update_count` and `compute_precision`."""
    return _instantiate_with_hints("optimizer", settings.optimizer, "head", "update_count", "compute_precision")


def build_transforms(settings: Settings) -> TransformPipeline:
    disable_telemetry()  # importing albumentations would otherwise check online for an update
    configs = settings.augment.transforms
    return TransformPipeline(
        [instantiate_partial(f"augment.transforms.{name}", config)() for name, config in configs.items()]
    )


def build_dataset(settings: Settings, split: Split, stride: int) -> MosaicDataset:
    """Build the augmented training dataset of `split`, for a detector whose largest stride is `stride`."""
    dataset_factory = partial(CropDataset, crops=settings.crops) if settings.crops else MosaicDataset
    return dataset_factory(
        split,
        ResizedImageCache(split, Preprocessor(settings)),
        compute_input_size(settings, stride),
        settings.augment,
        build_transforms(settings),
        settings.epochs,
        settings.seed,
    )


def compute_input_size(settings: Settings, stride: int) -> int:
    """Return the side of the square training input in pixels, rounded up to a multiple of `stride`."""
    return pad_to_stride(settings.sample_side, stride)
