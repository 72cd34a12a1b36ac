"""SimAM, the parameter-free attention (Yang et al., ICML 2021, eq. 5, 6).

The variance divides by the cell count minus 1, as in the paper's code listing.
"""

import torch
from torch import Tensor, nn

from skyablate.nn.layers.channels_last import COLUMNS, ROWS, broadcast_channels_last, reduce_mean


class SimAm(nn.Module):
    """Returns x * sigmoid((x - mean)^2 / (4 (variance + `regularization`)) + 1/2), with statistics per channel."""

    def __init__(self, channels: int, regularization: float = 1e-4) -> None:
        super().__init__()
        if regularization <= 0:
            raise ValueError(f"regularization must be positive, not {regularization}")
        self.regularization = regularization

    def forward(self, x: Tensor) -> Tensor:
        values = x.to(torch.promote_types(x.dtype, torch.float32))  # a square can overflow float16
        deviation_sq = (values - broadcast_channels_last(reduce_mean(values, ROWS, COLUMNS), x)).square()
        # A tensor, because tracing would freeze a Python number at the traced input size.
        cell_count = torch.ones_like(values[0, 0]).sum()
        variance = reduce_mean(deviation_sq, ROWS, COLUMNS) * (cell_count / (cell_count - 1).clamp(min=1))
        inverse_energy = deviation_sq * broadcast_channels_last(0.25 / (variance + self.regularization), x) + 0.5
        return x * inverse_energy.sigmoid().to(x.dtype)
