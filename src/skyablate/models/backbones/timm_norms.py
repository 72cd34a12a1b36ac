"""Fused kernels and SyncBatchNorm for timm's batch norms, which contain their activation. This module imports timm."""

from timm.layers import BatchNormAct2d, convert_sync_batchnorm
from torch import Tensor, nn

from skyablate.nn.kernels.norm_activation import try_fused_kernel


class FusedBatchNormAct2d(BatchNormAct2d):
    def forward(self, x: Tensor) -> Tensor:
        y = try_fused_kernel(x, self, self.act)
        return super().forward(x) if y is None else y


def replace_batch_norms(model: nn.Module) -> None:
    """Replace each `BatchNormAct2d` without dropout by a `FusedBatchNormAct2d` with the same state, in place."""
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if type(module) is BatchNormAct2d and type(module.drop) is nn.Identity:
            fused_norm = FusedBatchNormAct2d(module.num_features)
            # Unlike `state_dict`, this includes `eps`, the activation and the hooks by which timm collects features.
            fused_norm.__setstate__(module.__getstate__())
            model.set_submodule(name, fused_norm)


def synchronize_batch_norms(model: nn.Module) -> None:
    """Convert to SyncBatchNorm in place. torch's conversion, which Lightning uses, would drop timm's activations."""
    convert_sync_batchnorm(model)
    model.train(model.training)
