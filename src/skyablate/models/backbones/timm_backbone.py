"""Any timm feature extractor as a backbone (Wightman, PyTorch Image Models, 2019).

timm is imported on first use, because the import takes about a second and other backbones do not need it.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from skyablate.errors import SkyablateError, format_error
from skyablate.models.kit import Kit
from skyablate.nn.layers import Slot
from skyablate.structures import Channels, Pyramid, get_stride
from skyablate.utils.files import find_pretrained_file

PROBE_IMAGE_SIZE = 128


class PretrainedFeatureExtractor(nn.Module):
    """Wraps a third-party network: the `activation` option skips it, and `lr_factor` scales its learning rate."""

    def __init__(self, net: nn.Module, lr_factor: float) -> None:
        super().__init__()
        self.net, self.lr_factor = net, lr_factor

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.net(images)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, but keep frozen norms in eval mode so that their statistics do not change."""
        super().train(mode)
        for module in self.net.modules():
            if hasattr(module, "running_mean") and not any(weight.requires_grad for weight in module.parameters()):
                module.training = False
        return self


class TimmBackbone(nn.Module):
    """The timm model `name`, without the stages after the last of `levels`.

    It is built with random weights, so that loading a finished run needs no download; training calls `load_pretrained`.
    `pretrained` is true (the hub), false, or a directory or file. `frozen` is the last level whose stages are frozen.
    `frozen_depthwise` freezes the depthwise kernels, whose gradients are slow on a CPU. These two and `lr_factor` apply
    only to pretrained weights.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        kit: Kit,
        levels: Sequence[str],
        name: str,
        pretrained: bool | str,
        frozen: str | None,
        frozen_depthwise: bool,
        lr_factor: float,
    ) -> None:
        super().__init__()
        if frozen not in (None, "p1", "p2", "p3", "p4", "p5") or lr_factor <= 0:
            raise ValueError("frozen must be null or a level from p1 to p5, and lr_factor must be above 0")
        self.name, self.pretrained = name, pretrained
        indices = _get_feature_indices(name)
        if missing_levels := [level for level in levels if get_stride(level) not in indices]:
            raise ValueError(f"{name} has no feature map for {missing_levels[0]}: its strides are {list(indices)}")
        self._out_indices = {stride: index for stride, index in indices.items() if stride <= get_stride(levels[-1])}
        net = self._create_network(pretrained=False)
        self._is_nhwc = str(getattr(net, "output_fmt", "")).endswith("NHWC")
        self.borrowed = PretrainedFeatureExtractor(net, lr_factor if pretrained else 1)
        for buffer_name, key in (("mean", "mean"), ("deviation", "std")):
            self.register_buffer(buffer_name, torch.tensor(net.pretrained_cfg[key]).view(1, 3, 1, 1), persistent=False)

        channels_by_stride = self._prune_and_freeze_stages(get_stride(frozen) if frozen and pretrained else 0)
        for module in net.modules():
            if frozen_depthwise and pretrained and isinstance(module, nn.Conv2d) and module.weight.shape[1] == 1:
                module.requires_grad_(False)
        self.channels: Channels = {level: channels_by_stride[get_stride(level)] for level in levels}
        self.pool = kit.pool(self.channels[levels[-1]]) if kit.pool else nn.Identity()
        self.outputs = nn.ModuleDict({level: Slot(self.channels[level]) for level in levels})

    def forward(self, images: Tensor) -> Pyramid:
        *_, last_stride = features = self._extract_features(images)
        features[last_stride] = self.pool(features[last_stride])
        return {level: slot(features[get_stride(level)]) for level, slot in self.outputs.items()}

    def load_pretrained(self) -> None:
        """Load the weights that `pretrained` selects, downloading them if necessary."""
        if not self.pretrained:
            return
        source = {} if self.pretrained is True else {"file": str(find_pretrained_file(Path(self.pretrained)))}
        # timm warns that the classifier's weights are unused.
        logging.getLogger("timm").setLevel(logging.ERROR)
        try:
            tensors = self._create_network(pretrained=True, pretrained_cfg_overlay=source).state_dict()
        except Exception as error:
            raise SkyablateError(
                f"backbone: the weights of {self.name} cannot be loaded from {source.get('file', 'the hub')}: "
                f"{format_error(error)[:200]} Set backbone.pretrained=DIRECTORY to load a local copy, or "
                "backbone.pretrained=false to train from scratch."
            ) from None
        self.borrowed.net.load_state_dict({name: tensors[name] for name in self.borrowed.net.state_dict()})

    def _create_network(self, **kwargs: Any) -> Any:
        import timm

        from skyablate.models.backbones.timm_norms import replace_batch_norms

        net = timm.create_model(self.name, features_only=True, out_indices=tuple(self._out_indices.values()), **kwargs)
        replace_batch_norms(net)
        return net

    def _extract_features(self, images: Tensor) -> dict[int, Tensor]:
        """Normalize `images` and return the network's feature maps (batch, channels, h, w), keyed by stride."""
        outputs = self.borrowed(torch.addcmul(-self.mean / self.deviation, images, 1 / self.deviation))
        features = (x.permute(0, 3, 1, 2) if self._is_nhwc else x for x in outputs)
        return dict(zip(self._out_indices, features, strict=True))

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _prune_and_freeze_stages(self, frozen_stride: int) -> dict[int, int]:
        """Remove unused stages, freeze those up to `frozen_stride`, and return the channel count of each stride.

        Gradients identify the parameters of each feature map, independently of how the network names its stages.
        """
        net = self.borrowed.net.eval()
        try:
            features = self._extract_features(torch.zeros(1, 3, PROBE_IMAGE_SIZE, PROBE_IMAGE_SIZE))
        except (AssertionError, RuntimeError) as error:
            raise ValueError(f"{self.name} must accept images of any size ({error})") from None
        if any(x.shape[2:] != (PROBE_IMAGE_SIZE // stride,) * 2 for stride, x in features.items()):
            raise ValueError(f"the feature maps of {self.name} must have the input size divided by their stride")

        def find_used_parameters(max_stride: float) -> set[nn.Parameter]:
            sums, parameters = [x.sum() for stride, x in features.items() if stride <= max_stride], [*net.parameters()]
            gradients = torch.autograd.grad(sums, parameters, retain_graph=True, allow_unused=True) if sums else ()
            return {parameters[index] for index, gradient in enumerate(gradients) if gradient is not None}

        used_parameters, frozen_parameters = find_used_parameters(torch.inf), find_used_parameters(frozen_stride)
        for parameter in net.parameters():
            parameter.requires_grad_(parameter in used_parameters and parameter not in frozen_parameters)
        for stages in [module for module in net.modules() if isinstance(module, nn.Sequential)]:
            if used_parameters.intersection(stages.parameters()):
                for index, stage in enumerate(stages):
                    if (stage_parameters := set(stage.parameters())) and not stage_parameters & used_parameters:
                        stages[index] = nn.Identity()
        self.borrowed.train()
        return {stride: x.shape[1] for stride, x in features.items()}


def _get_feature_indices(name: str) -> dict[int, int]:
    """Return the index of the last feature map of each stride in the timm model `name`."""
    import timm

    # A name such as `hf-hub:...` is rejected because it would need a network request whenever the run is loaded.
    if ":" in name or not timm.is_model(name):
        raise ValueError(f"timm has no model named {name}; see timm.list_models(pretrained=True)")
    try:
        model: Any = timm.create_model(name, features_only=True)
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    return {feature["reduction"]: index for index, feature in enumerate(model.feature_info.info)}
