"""Class activation maps of a detector: LayerCAM (Jiang et al., 2021) and Grad-CAM (Selvaraju et al., 2017)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from skyablate.data.preprocessing import compute_margins, pad_images
from skyablate.errors import SkyablateError, format_suggestion
from skyablate.models.detector import Detector, to_network_input
from skyablate.records import Pixels

HEAD_INPUT_LAYER = "refine"  # an identity in most models; its output is the pyramid that the head reads
SCORE_EPSILON = 1e-7


def compute_activation_map(
    detector: Detector,
    image: Pixels,
    layer_name: str | None = None,
    class_indices: Sequence[int] | None = None,
    method: str = "layercam",
) -> NDArray[np.float32]:
    """Return the non-negative map (height, width) of the resized, unpadded `image` at the output of `layer_name`.

    The maps of a layer with several outputs, such as a pyramid, are added. The default layer is the head's input.
    """
    layer_name = layer_name or HEAD_INPUT_LAYER
    batch = torch.from_numpy(pad_images([image], detector.stride)).to(next(detector.parameters()).device)
    (_, height, width, _), features = batch.shape, []

    def capture_feature_map(output: Tensor) -> Tensor:
        # A gate (1, C, 1, 1) or a channels-last tensor does not have the image's aspect ratio.
        if output.ndim != 4 or output.shape[2] * width != output.shape[3] * height or output.shape[2:] == (1, 1):
            return output
        features.append(output if output.requires_grad else output.detach().requires_grad_())
        return features[-1].clone()  # the next layer may work in place

    def replace_output(_module: nn.Module, _inputs: Any, output: Any) -> Any:
        return tree_map_only(Tensor, capture_feature_map, output)

    with _find_layer(detector, layer_name).register_forward_hook(replace_output), torch.enable_grad():
        target = _compute_target(detector(to_network_input(batch)).compute_scores()[0], class_indices)
    if not features:
        raise SkyablateError(f"Layer '{layer_name}' outputs no feature map. Choose one from `skyablate cost --layers`.")
    gradients = torch.autograd.grad(target, features, materialize_grads=True) if target.requires_grad else ()
    if not any(gradient.any() for gradient in gradients):
        raise SkyablateError(f"Layer '{layer_name}' has no effect on the class scores. Choose an earlier layer.")

    total = torch.zeros(height, width, device=batch.device)
    for feature, gradient in zip(features, gradients, strict=True):
        weights = gradient.relu() if method == "layercam" else gradient.mean(dim=(2, 3), keepdim=True)
        level_map = (weights * feature.detach()).sum(dim=1, keepdim=True).relu()
        total += F.interpolate(level_map, (height, width), mode="bilinear")[0, 0]
    left, top = compute_margins(image.shape[1::-1], detector.stride)
    return total[top : top + image.shape[0], left : left + image.shape[1]].cpu().numpy()


def _compute_target(scores: Tensor, class_indices: Sequence[int] | None) -> Tensor:
    """Return the sum of each prior's best logit among `class_indices`, weighted by its score. `scores` is (P, C).

    The gradient of the score itself vanishes near 1, which would hide the most confident objects.
    """
    best_scores = (scores if class_indices is None else scores[:, class_indices]).amax(dim=1)
    return (best_scores.detach() * (best_scores * (1 - 2 * SCORE_EPSILON) + SCORE_EPSILON).logit()).sum()


def _find_layer(detector: Detector, name: str) -> nn.Module:
    layers = dict(detector.named_modules(remove_duplicate=False))
    if name not in layers:
        suggestion = format_suggestion(name, layers)
        raise SkyablateError(f"There is no layer '{name}'.{suggestion} `skyablate cost RUN --layers` lists them.")
    return layers[name]
