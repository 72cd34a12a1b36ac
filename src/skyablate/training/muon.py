"""Muon (Jordan et al., 2024) for kernels, and AdamW for the rest. torch's own Muon takes only 2-D parameters."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW

# The Newton-Schulz polynomial, which each iteration applies to the singular values.
LINEAR, CUBIC, QUINTIC = 3.4445, -4.7750, 2.0315
ITERATIONS = 5
# Depthwise kernels, output layers and gates have too few directions for it to help.
MIN_CHANNELS = 16
# Updates are scaled to the root mean square of AdamW's, so that one learning rate suits both (Liu et al., 2025, eq. 4).
UPDATE_RMS = 0.2


def orthogonalize(matrices: Tensor, compute_precision: str) -> Tensor:
    """Return `matrices` (n, rows, columns) with the same singular vectors, and singular values near 1.

    The iteration runs in bf16 if that is the run's `compute_precision`, and otherwise in float32.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, compute_precision).mT
    norm = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12
    if compute_precision == "bf16":
        # bf16 is too coarse to carry a Gram matrix from one iteration to the next, or to add to its diagonal.
        x = (matrices / norm).bfloat16()
        for _ in range(ITERATIONS):
            x = torch.baddbmm(x, _compute_higher_terms(x @ x.mT), x, beta=LINEAR)
        return x.to(matrices.dtype)
    # An iteration multiplies from the left by a function of the Gram matrix, so the columns need only be read twice.
    scale = 1 / norm
    gram = matrices @ matrices.mT * scale * scale
    product = factor = _compute_newton_schulz_factor(gram)
    for _ in range(ITERATIONS - 1):
        gram = factor @ gram @ factor
        factor = _compute_newton_schulz_factor(gram)
        product = factor @ product
    return (product * scale) @ matrices


def _compute_newton_schulz_factor(gram: Tensor) -> Tensor:
    factor = _compute_higher_terms(gram)
    factor.diagonal(dim1=1, dim2=2).add_(LINEAR)
    return factor


def _compute_higher_terms(gram: Tensor) -> Tensor:
    return torch.baddbmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC)


class Muon(AdamW):
    """Updates each kernel, as a matrix of output by input channels, along its orthogonalized Nesterov momentum.

    The cost grows with the square of the outputs. With `block`, at most that many are orthogonalized together.
    """

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float,
        betas: Sequence[float],
        weight_decay: float,
        block: int | None = None,
        compute_precision: str = "float32",
    ) -> None:
        if not 0 < momentum < 1:
            raise ValueError(f"momentum must be between 0 and 1, not {momentum}")
        if block is not None and block < 1:
            raise ValueError(f"block must be null or at least 1, not {block}")
        super().__init__(params, lr, (betas[0], betas[1]), weight_decay=weight_decay, fused=True)
        self.defaults["momentum"], self.block, self.compute_precision = momentum, block, compute_precision
        for group in self.param_groups:
            group["momentum"] = momentum

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the kernels and clear their gradients, so that AdamW then updates only the other parameters."""
        loss = closure() if closure else None
        for group in self.param_groups:
            kernels_by_shape = defaultdict(list)
            for kernel in group["params"]:
                if kernel.grad is not None and kernel.ndim > 1 and min(kernel.shape[:2]) >= MIN_CHANNELS:
                    kernels_by_shape[kernel.shape].append(kernel)
            for kernels in kernels_by_shape.values():
                self._update_kernels(kernels, group)
        super().step()
        return loss

    @torch.no_grad()
    def _update_kernels(self, kernels: list[Tensor], group: dict[str, Any]) -> None:
        directions = []
        for kernel in kernels:
            state = self.state[kernel]
            # Channels last, which is how kernels lie in memory.
            gradient, kernel.grad = kernel.grad.movedim(1, -1).flatten(1), None  # type: ignore[union-attr]
            if not state:
                # AdamW expects a count in every state that it loads.
                state.update(step=torch.zeros(()), velocity=torch.zeros_like(gradient))
            state["velocity"].lerp_(gradient, 1 - group["momentum"])
            directions.append(gradient.lerp_(state["velocity"], group["momentum"]))
        out_channels, in_features = directions[0].shape
        max_rows = min(self.block or out_channels, out_channels)
        block_rows = max(size for size in range(1, max_rows + 1) if out_channels % size == 0)
        blocks = torch.cat(directions).view(-1, block_rows, in_features)
        updates = orthogonalize(blocks, self.compute_precision).reshape(-1, out_channels, in_features)
        step_size = group["lr"] * UPDATE_RMS * max(block_rows, in_features) ** 0.5
        for kernel, update in zip(kernels, updates, strict=True):
            channels_last_kernel = kernel.movedim(1, -1)
            channels_last_kernel.mul_(1 - group["lr"] * group["weight_decay"]).sub_(
                update.reshape(channels_last_kernel.shape), alpha=step_size
            )
